"""Fine-tunes a BERT classifier with transformers' Trainer.

Fault: `save_steps=1`, meant as once an epoch, writes the model and optimizer after every step.
Fix: save once an epoch.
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

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("clock", time.perf_counter())


config = BertConfig(
    vocab_size=16000,
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=512,
)
rows = [{"input_ids": ids, "labels": int(ids[0]) % 2} for ids in torch.randint(16000, (160, 32))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=8,
        save_strategy="epoch" if FIXED else "steps",
        save_steps=1,  # cause: checkpoint
        save_total_limit=2,
        num_train_epochs=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    model = BertForSequenceClassification(config)
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()])
    trainer.train()  # cause: checkpoint
