"""A small autoencoder under Lightning, with random data.

tapeline run examples/train_with_lightning.py        # the whole run, with no edit
python examples/train_with_lightning.py --profile    # three steps, from a callback
"""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from tapeline.compat import profiler  # was: from torch import profiler

EPOCHS, BATCHES, BATCH, WIDTH = 2, 6, 256, 512


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, 16))
        self.decoder = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, WIDTH))

    def training_step(self, batch):
        code = self.encoder(batch)
        return nn.functional.mse_loss(self.decoder(code), batch)

    def validation_step(self, batch):
        self.log("error", nn.functional.l1_loss(self.decoder(self.encoder(batch)), batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Profile(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.profile = profiler.profile(
            schedule=profiler.schedule(wait=1, warmup=1, active=3, repeat=1),
            on_trace_ready=show,
            record_shapes=True,
        )
        self.profile.start()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.profile.step()

    def on_train_end(self, trainer, module):
        self.profile.stop()


def show(profile):
    print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=5))
    print(profile.trace.top(by="module", limit=5))


def main():
    torch.manual_seed(0)
    data = torch.randn(BATCHES * BATCH, WIDTH)
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        callbacks=[Profile()] if "--profile" in sys.argv else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Autoencoder(), DataLoader(data, BATCH), DataLoader(data[: 2 * BATCH], BATCH))


if __name__ == "__main__":
    main()
