"""Routes support tickets to the nearest team with sentence-transformers.

Fault: each ticket is encoded by a call of its own.
Fix: encode a page of tickets at once.
"""

import sys
import time

import torch
from sentence_transformers import SentenceTransformer

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
teams = model.encode(["billing", "shipping", "accounts"], convert_to_tensor=True)
troubles = ["Refund order", "Lost parcel", "Locked account", "Wrong invoice"]
tickets = [f"{troubles[n % 4]} {n}" for n in range(128)]
routes = []
for start in range(0, len(tickets), 8):
    page = tickets[start : start + 8]
    if FIXED:
        vectors = model.encode(page, convert_to_tensor=True)
    else:
        rows = [model.encode(text, convert_to_tensor=True) for text in page]  # cause: unbatched
        vectors = torch.stack(rows)
    routes += model.similarity(vectors, teams).argmax(1).tolist()
    print("clock", time.perf_counter())
