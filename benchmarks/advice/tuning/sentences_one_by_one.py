"""Embeds search queries with sentence-transformers.

Fault: `encode` is called for each query.
Fix: give it the whole list.
"""

import random
import sys
import time

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)

words = ["cheap", "red", "winter", "boots", "for", "children", "leather", "bag", "sale", "near"]
queries = [" ".join(random.choices(words, k=5)) for _ in range(128)]
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
model.encode("warm up")
print("clock", time.perf_counter())
if fixed:
    vectors = model.encode(queries, batch_size=32)
else:
    vectors = np.stack([model.encode(query) for query in queries])  # cause: unbatched
print("clock", time.perf_counter())
print(vectors.shape)
