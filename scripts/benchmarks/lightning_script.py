"""What a Lightning user would write for the MLP: `lightning_script.py RANKS STEPS FOLDER`."""

import sys

import lightning as pl
import torch
import torch.nn.functional as F
from bare_script import fashion
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Module(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        if self.global_step == 0:
            print("FIRST STEP", flush=True)
        loss = F.cross_entropy(self.model(batch[0] / 127.5 - 1), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3, fused=True)


if __name__ == "__main__":
    ranks, steps = int(sys.argv[1]), int(sys.argv[2])
    data = TensorDataset(*fashion())
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        max_steps=steps,
        logger=pl.pytorch.loggers.WandbLogger(save_dir=sys.argv[3], offline=True),
        enable_progress_bar=False,
    )
    trainer.fit(Module(), DataLoader(data, 128 // ranks, shuffle=True))
