"""Trains a small GPT-2 with transformers' Trainer.

Fault: gradient checkpointing was kept from a recipe for a large model, though memory is plentiful.
Fix: turn it off.
"""

import sys
import tempfile
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("clock", time.perf_counter())


config = GPT2Config(
    vocab_size=256,
    n_positions=128,
    n_embd=64,
    n_layer=4,
    n_head=4,
    use_cache=False,
    bos_token_id=0,
    eos_token_id=0,
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (64, 128))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_checkpointing=not FIXED,  # cause: recomputation
        save_strategy="no",
        num_train_epochs=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[Clock()])
    trainer.train()  # cause: recomputation
