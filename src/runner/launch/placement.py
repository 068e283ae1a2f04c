"""Which device and how many ranks a run gets."""

import os
import sys
from pathlib import Path

from ... import extras
from ...utils.errors import Refused
from ..config import Config, find_targets, schema
from . import cards
from .rank_info import RankInfo

CPU_RANK_LIMIT = 16  # on one node; each rank takes about 0.4 GB


def gpu_count() -> int:
    """Apple's GPU does not count. It has no collectives, and is used only if it is asked for."""
    import torch

    kind = torch.accelerator.current_accelerator(check_available=True)
    return torch.accelerator.device_count() if kind and kind.type != "mps" else 0


def device_type(wish: str) -> str:
    """`auto` means the CPU only on a machine that has no GPU to offer."""
    if wish == "cpu":
        return "cpu"
    import torch

    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind and (wish == kind.type or (wish == "auto" and gpu_count())):
        return kind.type
    if wish == "mps":
        raise Refused("trainer.device=mps, but torch finds no Apple GPU. Set trainer.device=cpu.")
    env = os.environ
    allocated = any(env.get(f"SLURM_{name}") for name in ("JOB_GPUS", "STEP_GPUS"))
    installed = any(Path("/dev").glob("nvidia[0-9]*")) and "CUDA_VISIBLE_DEVICES" not in env
    if wish == "cuda" or allocated or (installed and "SLURM_JOB_ID" not in env):
        promise = "SLURM gave this job GPUs" if allocated else "This machine has a GPU"
        raise Refused(
            f"{'trainer.device=cuda' if wish == 'cuda' else promise}, but torch finds no working "
            f"CUDA. {cards.why_no_cuda(torch.version.cuda, torch.__version__)}\n"
            "Or set trainer.device=cpu."
        )
    return "cpu"


def _check_cards(count: int) -> None:
    import torch

    for index in range(min(count, gpu_count())) if torch.version.cuda else ():
        card = torch.cuda.get_device_properties(index)
        capability, built_for = 10 * card.major + card.minor, torch.cuda.get_arch_list()
        if problem := cards.why_no_kernels(card.name, capability, built_for, torch.__version__):
            raise Refused(problem)


def place(config: Config, rank_info: RankInfo | None) -> Config:
    """The config with numbers for `trainer.gpus` and `trainer.nodes`, if they can be had."""
    trainer, launcher = config["trainer"], config["launcher"]["kind"]
    gpus, nodes = trainer["gpus"], trainer["nodes"]
    if rank_info is None and launcher == "slurm":
        # The login node says nothing about the job's nodes.
        gpus, device = 1 if gpus == "auto" else gpus, trainer["device"]
    else:
        device = device_type(trainer["device"])
        if rank_info is None:
            gpus = _ranks_here(gpus, device)
            if trainer["gpus"] == "auto" and "ckpt" not in config:
                gpus = min([gpus, *(extra.most_ranks or gpus for extra in extras.in_use(config))])
        else:
            gpus = _ranks_of(rank_info, gpus, nodes, device)
        if device == "cuda":
            _check_cards(gpus)
    if nodes == "auto":
        nodes = rank_info.nodes if rank_info else 1

    if rank_info is None and launcher == "local" and nodes > 1:
        raise Refused(
            f"trainer.nodes={nodes}, but launcher=local starts ranks on this 1 node. "
            "Use launcher=slurm or launcher=torchrun, or set trainer.nodes=1."
        )
    if rank_info is None and device == "cpu" and gpus > CPU_RANK_LIMIT:
        raise Refused(
            f"trainer.gpus={gpus} on the CPU, but the limit is {CPU_RANK_LIMIT} CPU ranks."
        )
    ranks = rank_info.world_size if rank_info else gpus * nodes
    _check_ranks(config, ranks, device)
    return config | {"trainer": trainer | {"gpus": gpus, "nodes": nodes}}


def _ranks_here(wish: int | str, device: str) -> int:
    visible = 0 if device == "cpu" else gpu_count()
    if isinstance(wish, str):
        return visible or 1
    if 0 < visible < wish:
        raise Refused(f"trainer.gpus={wish}, but {_visible()}. Set trainer.gpus={visible}.")
    return wish


def _ranks_of(rank_info: RankInfo, gpus: int | str, nodes: int | str, device: str) -> int:
    for key, wish, real in (
        ("gpus", gpus, rank_info.local_size),
        ("nodes", nodes, rank_info.nodes),
    ):
        if wish not in ("auto", real):
            what = "ranks on each node" if key == "gpus" else "nodes"
            raise Refused(
                f"trainer.{key}={wish}, but this job was started with {real} {what}. "
                f"Leave trainer.{key} out, or start the job with {wish}."
            )
    visible = 0 if device == "cpu" else gpu_count()
    has_own_gpu = rank_info.by_srun and visible == 1  # as under --gpus-per-task
    if 0 < visible < rank_info.local_size and not has_own_gpu:
        raise Refused(f"This job has {rank_info.local_size} ranks on a node, but {_visible()}.")
    return rank_info.local_size


def _visible() -> str:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    why = f" (CUDA_VISIBLE_DEVICES={mask})" if mask else ""
    return f"only {gpu_count()} GPUs are visible{why}"


def _check_ranks(config: Config, ranks: int, device: str) -> None:
    trainer = config["trainer"]
    if device == "mps" and ranks > 1:
        raise Refused(f"trainer.device=mps runs one rank. For {ranks}, set trainer.device=cpu.")
    if "data" not in config or "ckpt" in config:  # nothing is trained
        return
    batch_size, accumulate = config["data"]["batch_size"], schema.accumulate(config)
    for extra in extras.in_use(config):
        extra.check(ranks)
    if batch_size < ranks * accumulate:
        parts = f" times trainer.accumulate={accumulate}" if accumulate > 1 else ""
        raise Refused(
            f"data.batch_size={batch_size} is the batch of all ranks together, and is smaller "
            f"than {ranks} ranks{parts}. Raise it to at least {ranks * accumulate}."
        )
    if trainer["sync_batchnorm"] and device == "cpu" and ranks > 1:
        raise Refused(
            "torch's SyncBatchNorm needs GPUs. On the CPU, set trainer.sync_batchnorm=false."
        )


def check_importable(config: Config) -> None:
    """New processes cannot see what a notebook cell or the calling script defines."""
    for target in find_targets(config):
        if target.startswith("__main__."):
            where = Path(getattr(sys.modules["__main__"], "__file__", "a cell")).name
            raise Refused(
                f"{target} is defined in {where}, which other processes cannot import. "
                "Move it to a module and name that in _target_, or set trainer.gpus=1."
            )
