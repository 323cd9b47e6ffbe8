"""A small GPT-2 under `transformers.Trainer`, with random weights and text.

tapeline run examples/train_with_transformers.py        # the whole run, with no edit
python examples/train_with_transformers.py --profile    # three steps, from a callback
"""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from tapeline.compat import profiler  # was: from torch import profiler

STEPS, BATCH, CONTEXT, WORDS = 8, 4, 64, 256


class Profile(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.profile = profiler.profile(
            schedule=profiler.schedule(wait=1, warmup=1, active=3, repeat=1),
            on_trace_ready=show,
            record_shapes=True,
        )
        self.profile.start()

    def on_step_end(self, args, state, control, **kwargs):
        self.profile.step()

    def on_train_end(self, args, state, control, **kwargs):
        self.profile.stop()


def show(profile):
    print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=5))
    print(profile.trace.top(by="module", limit=5))


def main():
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "n_positions": CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    texts = torch.randint(WORDS, (STEPS * BATCH * 2, CONTEXT))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=2,
            dataloader_pin_memory=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": text, "labels": text} for text in texts],
            callbacks=[Profile()] if "--profile" in sys.argv else [],
        ).train()


if __name__ == "__main__":
    main()
