"""Under torchrun: trains a large GPT with `fsdp`, `ddp` or a `plain` FSDP2 loop. Prints JSON."""

import contextlib
import io
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from instep import Mean, Task, fit, load_config
from instep.models.gpt import GPT

SIZES = {"vocabulary": 256, "context": 32, "layers": 12, "heads": 16, "width": 1024}
STEPS, BATCH, SAVE_EVERY, RATE = 8, 4, 4, 1e-4
starts: list[float] = []  # of each step's forward pass
losses: list[float] = []


def windows(count: int) -> TensorDataset:
    tokens = torch.randint(16, (count, 33), generator=torch.Generator().manual_seed(count))
    return TensorDataset(tokens[:, :-1], tokens[:, 1:])


def loss_of(model: torch.nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    if model.training:
        starts.append(time.perf_counter())
    loss = F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())
    if model.training:
        losses.append(loss.item())
    return loss


class NextToken(Task):
    def loss(self, batch: list[torch.Tensor]) -> Mean:
        return Mean(loss_of(self.model, batch) * len(batch[0]), len(batch[0]))


def ours(strategy: str, folder: str) -> float:
    """With one validation, at the end. Returns the seconds that a save takes."""
    settings = [f"trainer.strategy={strategy}", f"trainer.max_steps={STEPS}", "logger=none"]
    settings += [f"checkpoint.every={SAVE_EVERY}", f"trainer.val_every={STEPS}", "data=dataset"]
    settings += ["schedule=constant", f"optimizer.lr={RATE}", f"data.batch_size={BATCH}"]
    config = load_config([*settings, "trainer.device=cpu", f"run_dir={folder}"])
    config.model = {"_target_": f"{GPT.__module__}.GPT", **SIZES}
    config.task = {"_target_": "__main__.NextToken"}
    config.data.train = {"_target_": "__main__.windows", "count": STEPS * BATCH}
    config.data.val = {"_target_": "__main__.windows", "count": BATCH}
    with contextlib.redirect_stdout(io.StringIO()):
        return fit(config).summary["seconds"]["saving"] / (STEPS // SAVE_EVERY)


def plain(folder: str) -> float:
    """As torch's tutorial has it: built on the meta device, and saved with torch's default."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = GPT(**SIZES)
    for module in (*model.blocks, model):
        fully_shard(module)
    model.to_empty(device="cpu")
    model.angles = GPT(**SIZES | {"layers": 1}).angles
    torch.manual_seed(dist.get_rank())
    for name, weight in model.named_parameters():
        shard = weight.detach().to_local()
        spread = 0.02 / (2 * SIZES["layers"]) ** 0.5 if "_out" in name else 0.02
        shard.normal_(std=spread) if weight.ndim == 2 else shard.fill_(1)

    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    data, saving = windows(STEPS * BATCH), []
    for step in range(1, STEPS + 1):
        own = torch.arange(BATCH).chunk(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        loss_of(model, data[own + (step - 1) * BATCH]).backward()
        optimizer.step()
        if step % SAVE_EVERY == 0:
            start = time.perf_counter()
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=Path(folder, str(step)))
            saving.append(time.perf_counter() - start)
    return statistics.mean(saving)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory(dir=".") as own_folder:
        folders = [own_folder]
        dist.broadcast_object_list(folders)
        save = plain(folders[0]) if sys.argv[1] == "plain" else ours(sys.argv[1], folders[0])
        status = Path("/proc/self/status").read_text()
        peak = torch.tensor(int(status.partition("VmHWM:")[2].split()[0]) / 1e6)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
    steps = enumerate(itertools.pairwise(starts), 1)
    usual = [end - start for step, (start, end) in steps if step > 1 and step % SAVE_EVERY]
    if dist.get_rank() == 0:
        figures = {"step": statistics.median(usual), "memory": peak.item(), "save": save}
        print(json.dumps(figures | {"loss": statistics.mean(losses)}))
