"""Labels product reviews with a transformers pipeline.

Fault: given a list and no `batch_size`, the pipeline runs the model on one review at a time.
Fix: pass `batch_size`.
"""

import sys
import time

import torch
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification, pipeline

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
config = BertConfig(
    hidden_size=128, num_hidden_layers=4, num_attention_heads=4, intermediate_size=512
)
classify = pipeline(
    "text-classification", BertForSequenceClassification(config), tokenizer=tokenizer, device="cpu"
)
verdicts = ["works well", "broke at once", "is good value", "came late"]
options = {"batch_size": 24} if FIXED else {}
labels = []
for product in range(16):
    reviews = [f"Item {product} {verdicts[n % 4]}, {n} days on." for n in range(24)]
    results = classify(reviews, **options)  # cause: unbatched
    labels += [result["label"] for result in results]
    print("clock", time.perf_counter())
