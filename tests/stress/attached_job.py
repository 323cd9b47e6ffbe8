"""A busy training job that knows nothing of tapeline, and prints a digest of all its losses.

    attached_job.py STEPS METHOD [compiled]

With 0 steps, it goes on until the file `enough` appears. METHOD starts the loader's workers.
"""

import gc
import hashlib
import itertools
import json
import os
import sys
import threading

import torch


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 64 * 16

    def __getitem__(self, index):
        features = torch.randn(32)  # each worker's seed comes from the loop's generator
        return features, (features.sum() > 0).long()


def work():
    weights = torch.ones(48, 48, requires_grad=True)
    for _ in range(20):
        (weights @ weights).relu().sum().backward()


def churn(done):
    """Operators, allocations and backward passes on other threads, which come and go."""
    while not done.wait(0.002):
        (thread := threading.Thread(target=work)).start()
        thread.join()


def main(steps, method, compiled=False):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(
        torch.nn.Linear(32, 128), torch.nn.Dropout(0.1), torch.nn.ReLU(), torch.nn.Linear(128, 2)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    forward = torch.compile(model, backend="aot_eager") if compiled else model
    # One keeps its workers, and the other starts new ones for each epoch.
    loaders = [
        torch.utils.data.DataLoader(
            Noise(),
            16,
            True,
            num_workers=2,
            persistent_workers=stay,
            multiprocessing_context=method,
        )
        for stay in (True, False)
    ]
    work()  # a worker that is forked during an operator's first call would hang in its own
    done = threading.Event()
    threads = [threading.Thread(target=churn, args=(done,), daemon=True) for _ in range(2)]
    for thread in threads:
        thread.start()
    digest = hashlib.sha256()
    batches = (batch for loader in itertools.cycle(loaders) for batch in loader)
    for step, (features, labels) in enumerate(batches, 1):
        loss = torch.nn.functional.cross_entropy(forward(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        digest.update(loss.item().hex().encode())
        if step == 1:
            print("training", flush=True)
        if step == steps or (not steps and os.path.exists("enough")):
            break
    done.set()
    for thread in threads:
        thread.join()
    print(json.dumps({"steps": step, "loss": loss.item().hex(), "losses": digest.hexdigest()}))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
    # The queues' threads free semaphores. One that the exit stops halfway is reported as leaked.
    gc.collect()
    for other in set(threading.enumerate()) - {threading.main_thread()}:
        other.join(10)
