"""Supervised fine-tuning of a small Llama with TRL.

Fault: gradient checkpointing is on, though the activations take only a few MiB.
Fix: turn it off.
"""

import sys
import tempfile
import time

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig, SFTTrainer

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("clock", time.perf_counter())


words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(256)}, unk_token="w2"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
rows = Dataset.from_dict({"input_ids": torch.randint(3, 256, (120, 64)).tolist()})
config = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=6,
    num_attention_heads=4,
)
with tempfile.TemporaryDirectory() as folder:
    arguments = SFTConfig(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        gradient_checkpointing=not fixed,
        bf16=False,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    model = LlamaForCausalLM(config)
    trainer = SFTTrainer(
        model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[Clock()]
    )
    trainer.train()  # cause: recomputation
