"""Trains an autoencoder with Lightning, and validates it after each epoch."""

import tempfile
import time

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

torch.set_num_threads(1)
torch.manual_seed(0)


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 1024), nn.GELU(), nn.Linear(1024, 64))
        self.decoder = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 784))

    def loss(self, images):
        return functional.mse_loss(self.decoder(self.encoder(images)), images)

    def training_step(self, images, index):
        return self.loss(images)

    def validation_step(self, images, index):
        self.log("validation_loss", self.loss(images))

    def on_train_batch_end(self, *_):
        print("clock", time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


train, validation = torch.rand(21 * 256, 784).split([20 * 256, 256])
with tempfile.TemporaryDirectory() as folder:
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=folder,
    )
    trainer.fit(Autoencoder(), DataLoader(train, 256, shuffle=True), DataLoader(validation, 256))
