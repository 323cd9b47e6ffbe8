"""Corrects the spelling of reviews, and classifies them with a transformers pipeline.

Fault: difflib searches the dictionary for every word, even those that are in it.
Fix: search only for unknown words.
"""

import difflib
import random
import string
import sys
import time

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    DistilBertConfig,
    DistilBertForSequenceClassification,
    PreTrainedTokenizerFast,
    pipeline,
)

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)

known = ["".join(random.choices(string.ascii_lowercase, k=6)) for _ in range(150)]
ids = {word: i for i, word in enumerate(["[PAD]", "[UNK]", *known])}
backend = Tokenizer(models.WordLevel(ids, unk_token="[UNK]"))
backend.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
config = DistilBertConfig(vocab_size=len(ids), dim=256, hidden_dim=1024, n_layers=3, n_heads=4)
model = DistilBertForSequenceClassification(config).eval()
classify = pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")


def correct(word):
    if fixed and word in ids:
        return word
    matches = difflib.get_close_matches(word, known, n=1)  # cause: library_bound
    return matches[0] if matches else word


for _ in range(30):
    reviews = [[*random.choices(known, k=11), random.choice(known)[1:]] for _ in range(16)]
    labels = classify([" ".join(map(correct, review)) for review in reviews], batch_size=16)
    print("clock", time.perf_counter())
