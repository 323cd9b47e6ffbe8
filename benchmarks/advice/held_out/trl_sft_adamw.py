"""Tunes a small Llama on short answers with TRL's SFTTrainer.

Fault: the recipe names `adamw_torch`, which updates one tensor at a time.
Fix: `adamw_torch_fused`.
"""

import sys
import tempfile
import time

import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("clock", time.perf_counter())


tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
config = LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=64,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
)
answers = Dataset.from_dict({"text": [f"Twice {n} is {2 * n}." for n in range(16)]})
with tempfile.TemporaryDirectory() as folder:
    arguments = SFTConfig(
        folder,
        per_device_train_batch_size=1,
        optim="adamw_torch_fused" if FIXED else "adamw_torch",  # cause: slow_optimizer
        max_grad_norm=0.0,
        gradient_checkpointing=False,
        bf16=False,
        save_strategy="no",
        num_train_epochs=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        LlamaForCausalLM(config),
        arguments,
        train_dataset=answers,
        processing_class=tokenizer,
        callbacks=[Clock()],
    )
    trainer.train()  # cause: slow_optimizer
