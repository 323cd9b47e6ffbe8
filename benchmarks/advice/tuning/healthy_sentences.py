"""Embeds a corpus in batches with sentence-transformers, and searches it."""

import random
import time

import torch
from sentence_transformers import SentenceTransformer

torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)

words = ["the", "order", "arrived", "late", "and", "box", "was", "damaged", "refund", "please"]
corpus = [" ".join(random.choices(words, k=random.randint(9, 13))) for _ in range(384)]
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
query = model.encode(["my parcel is broken"], convert_to_tensor=True)
print("clock", time.perf_counter())
vectors = model.encode(corpus, batch_size=32, convert_to_tensor=True)
print("clock", time.perf_counter())
print(corpus[model.similarity(query, vectors).argmax()])
