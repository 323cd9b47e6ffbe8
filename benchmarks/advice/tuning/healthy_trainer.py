"""Trains a small GPT-2 with transformers' Trainer, on text that is already tokenized."""

import tempfile
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

torch.set_num_threads(1)
torch.manual_seed(0)


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("clock", time.perf_counter())


config = GPT2Config(
    vocab_size=512, n_embd=192, n_layer=3, n_head=4, attn_pdrop=0, bos_token_id=0, eos_token_id=0
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(512, (120, 64))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=6,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[Clock()]).train()
