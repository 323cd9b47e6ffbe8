"""Trains a small image classifier with Lightning.

Fault: each sample decodes a full-size photo, only to shrink it to 32 pixels.
Fix: shrink the photos once, when the data set is prepared.
"""

import sys
import tempfile
import time
from pathlib import Path

import lightning
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)


class Photos(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB").resize((32, 32))  # cause: data_wait
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return pixels / 255, index % 10


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 32, 3),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, 2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, 10),
        )

    def training_step(self, batch, index):
        return functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        print("clock", time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


with tempfile.TemporaryDirectory() as folder:
    paths = [Path(folder, f"{i}.jpg") for i in range(16)]
    for path in paths:
        photo = Image.fromarray(np.random.randint(256, size=(60, 80, 3), dtype=np.uint8))
        photo.resize((32, 32) if fixed else (640, 480)).save(path)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=folder,
    )
    trainer.fit(Classifier(), DataLoader(Photos(paths * 30), batch_size=16, shuffle=True))
