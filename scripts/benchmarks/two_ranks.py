"""Under torchrun: times our loop and a bare DDP loop in turn, and prints JSON."""

import json
import sys

import torch.distributed as dist

from . import OURS, contenders
from .cases import FASHION_MLP

if __name__ == "__main__":
    dist.init_process_group("gloo")
    entries = {OURS: contenders.ours, "bare DDP loop": contenders.bare}
    results: dict[str, list] = {name: [] for name in entries}
    for _ in range(int(sys.argv[1])):
        for name, contender in entries.items():
            results[name].append(contender(FASHION_MLP))
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()
