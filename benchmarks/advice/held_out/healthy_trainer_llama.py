"""Trains a small Llama on packed tokens with transformers' Trainer."""

import tempfile
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

torch.set_num_threads(1)
torch.manual_seed(0)


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("clock", time.perf_counter())


config = LlamaConfig(
    vocab_size=512,
    hidden_size=192,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    use_cache=False,
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(512, (128, 96))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=8,
        optim="adamw_torch_fused",
        save_strategy="no",
        num_train_epochs=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows, callbacks=[Clock()]).train()
