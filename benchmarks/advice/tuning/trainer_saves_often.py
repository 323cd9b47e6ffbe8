"""Fine-tunes a small BERT classifier with transformers' Trainer.

Fault: the model and the optimizer are saved after every second step.
Fix: save every 500 steps.
"""

import sys
import tempfile
import time

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("clock", time.perf_counter())


config = BertConfig(
    vocab_size=8000,
    hidden_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=512,
)
rows = [{"input_ids": torch.randint(8000, (32,)), "labels": i % 2} for i in range(132)]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        save_steps=500 if fixed else 2,
        save_total_limit=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    model = BertForSequenceClassification(config)
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()])
    trainer.train()  # cause: checkpoint
