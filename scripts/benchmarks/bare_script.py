"""The least that a DDP script does before its first step. Start it with torchrun."""

import gzip
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


def read(name: str, header: int) -> Tensor:
    content = gzip.decompress(Path(os.environ["FASHION_MNIST"], name).read_bytes())
    return torch.frombuffer(bytearray(content[header:]), dtype=torch.uint8)


def fashion() -> tuple[Tensor, Tensor]:
    images = read("train-images-idx3-ubyte.gz", 16).view(-1, 784)
    return images, read("train-labels-idx1-ubyte.gz", 8).long()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    images, labels = fashion()
    layers = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    print("FIRST STEP", flush=True)
    F.cross_entropy(model(images[:64] / 127.5 - 1), labels[:64]).backward()
    optimizer.step()
    dist.destroy_process_group()
