"""Trains a thumbnail classifier on a folder of photographs with Lightning.

Fault: each JPEG is decoded at full size, only to be shrunk to 48 pixels.
Fix: have the decoder scale it down, with `draft`.
"""

import sys
import tempfile
import time
from pathlib import Path

import lightning
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as photo:
            if FIXED:
                photo.draft("RGB", (48, 48))
            small = photo.convert("RGB").resize((48, 48))  # cause: data_wait
        return torch.from_numpy(np.array(small)).permute(2, 0, 1) / 255, index % 4


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 32, 3, 2),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, 4),
        )

    def training_step(self, batch, index):
        inputs, labels = batch
        return F.cross_entropy(self.net(inputs), labels)

    def on_train_batch_end(self, outputs, batch, index):
        print("clock", time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


with tempfile.TemporaryDirectory() as folder:
    paths = [Path(folder, f"{number}.jpg") for number in range(8)]
    for path in paths:
        colours = torch.randint(256, (12, 16, 3), dtype=torch.uint8).numpy()
        Image.fromarray(colours).resize((1024, 768)).save(path)
    loader = torch.utils.data.DataLoader(Photos(paths * 20), batch_size=8, shuffle=True)
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(), loader)
