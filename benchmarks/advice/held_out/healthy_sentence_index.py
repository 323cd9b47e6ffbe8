"""Builds a search index of short passages, in batches, with sentence-transformers."""

import time

import torch
from sentence_transformers import SentenceTransformer

torch.set_num_threads(1)
torch.manual_seed(0)

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
towns = ["Leeds", "Porto", "Turin", "Lyon"]
passages = [f"Train {n} to {towns[n % 4]} leaves from the north platform." for n in range(480)]
index = []
for start in range(0, len(passages), 32):
    page = passages[start : start + 32]
    index.append(model.encode(page, convert_to_tensor=True, normalize_embeddings=True))
    print("clock", time.perf_counter())
print("indexed", len(torch.cat(index)))
