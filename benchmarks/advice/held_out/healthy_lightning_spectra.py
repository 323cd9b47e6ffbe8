"""Trains a classifier of spectra, which are held in memory, with Lightning."""

import tempfile
import time

import lightning
import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [
            nn.Sequential(
                nn.Conv1d(64, 64, 5, padding=2, bias=False),
                nn.BatchNorm1d(64),
                nn.ReLU(inplace=True),
            )
            for _ in range(4)
        ]
        self.net = nn.Sequential(
            nn.Conv1d(1, 64, 4, 4),
            *blocks,
            nn.AdaptiveAvgPool1d(1),
            nn.Flatten(),
            nn.Linear(64, 10),
        )

    def training_step(self, batch, index):
        inputs, labels = batch
        return F.cross_entropy(self.net(inputs), labels)

    def on_train_batch_end(self, outputs, batch, index):
        print("clock", time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


spectra = torch.utils.data.TensorDataset(torch.randn(640, 1, 512), torch.randint(10, (640,)))
with tempfile.TemporaryDirectory() as folder:
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(), torch.utils.data.DataLoader(spectra, batch_size=40, shuffle=True))
