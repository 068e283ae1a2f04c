"""Each row of the benchmark: its contenders, and the ratios that we aim for."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from . import OURS, processes
from .contenders import accelerate, bare, captured, lightning, ours
from .work import FASHION_TRAIN, Work

EPOCH = FASHION_TRAIN // 128
PAST_FIRST_LOG = 128  # steps; W&B's first log in a process spends 0.1 s on an import
FASHION_MLP = Work("mlp", (1, 28, 28), 128, PAST_FIRST_LOG, steps=EPOCH, source="fashion")


@dataclass(frozen=True)
class Target:
    peer: str
    speedup: float  # the peer's figure over ours must reach this
    ours: str = OURS


@dataclass(frozen=True)
class Case:
    title: str
    unit: str
    contenders: dict[str, Callable[[], tuple]] = field(default_factory=dict)
    targets: tuple[Target, ...] = ()
    measure_all: Callable[[int], dict[str, list]] | None = None  # in place of `contenders`


def _loops(work: Work) -> dict[str, Callable]:
    loops = {OURS: ours, "bare loop": bare, "Accelerate": accelerate, "Lightning": lightning}
    loops |= {"Lightning, logging its loss": partial(lightning, logs=True)}
    loops |= {"hand-captured graph": captured} if work.device == "cuda" else {}
    return {name: partial(loop, work) for name, loop in loops.items()}


SHARDED_FIGURES = {"step": ("s", 1.1), "memory": ("GB at most", 1.2), "save": ("s", None)}


@cache
def _sharded_runs(ranks: int, repeats: int) -> list[dict[str, dict]]:
    """One run gives all three figures."""
    names = {OURS: "fsdp", "plain FSDP2": "plain", f"{OURS}, DDP": "ddp"}
    return [
        {name: processes.on_ranks(ranks, "sharded", word) for name, word in names.items()}
        for _ in range(repeats)
    ]


def _sharded_figure(ranks: int, figure: str, repeats: int) -> dict[str, list]:
    runs = _sharded_runs(ranks, repeats)
    return {name: [(run[name][figure], run[name]["loss"]) for run in runs] for name in runs[0]}


def cpu_cases(photos: Path) -> dict[str, Case]:
    folder = Work("cnn", (3, 32, 32), 32, warmup=10, steps=100, source=str(photos))
    cases = {
        "cpu-mlp": Case(
            "CPU, one thread: MLP, a Fashion-MNIST epoch",
            "ms a step",
            _loops(FASHION_MLP)
            | {
                "Lightning, per-sample loader": partial(lightning, FASHION_MLP, 0),
                f"{OURS}, with a validation and a save": partial(ours, FASHION_MLP, validate=True),
            },
            (
                Target("Lightning, per-sample loader", 6),
                Target("Lightning", 1),
                Target("bare loop", 1 / 1.15),
            ),
        ),
        "cpu-ddp": Case(
            "CPU, 2 ranks: the same epoch",
            "ms a step",
            targets=(Target("bare DDP loop", 1 / 1.15),),
            measure_all=partial(processes.two_ranks, "two_ranks"),
        ),
        "folder": Case(
            "CPU: CNN on a folder of JPEGs, 2 workers",
            "ms a step",
            {OURS: partial(ours, folder), "Lightning": partial(lightning, folder, 2)},
            (Target("Lightning", 1),),
        ),
        "answers": Case(
            "Time to an answer",
            "s",
            {
                f"{OURS} --help": partial(processes.answer, *processes.TRAIN, "--help"),
                f"{OURS}, misspelt key": partial(
                    processes.answer, *processes.TRAIN, "trainer.gpsu=2"
                ),
                "import torch": partial(processes.answer, sys.executable, "-c", "import torch"),
            },
            (
                Target("import torch", 1, f"{OURS} --help"),
                Target("import torch", 1, f"{OURS}, misspelt key"),
            ),
        ),
        "memory": Case(
            "Peak memory: MLP on Fashion-MNIST",
            "MB",
            {
                OURS: partial(processes.peak_memory, OURS, 10_000),
                f"{OURS}, a tenth of the steps": partial(processes.peak_memory, OURS, 1000),
                "Lightning, a tenth of the steps": partial(
                    processes.peak_memory, "Lightning", 1000
                ),
            },
            (
                Target(f"{OURS}, a tenth of the steps", 1 / 1.05),
                Target("Lightning, a tenth of the steps", 1),
            ),
        ),
        "save": _save_case("cpu"),
    }
    if Path(__file__).with_name("sft.py").exists():  # a fork may have left it out
        steps = {OURS: partial(processes.sft, "ours"), "Trainer": partial(processes.sft, "trainer")}
        cases["sft"] = Case("CPU: LoRA on distilgpt2", "ms a step", steps, (Target("Trainer", 1),))
    sizes = {"2 billion samples": 2 * 10**9, "10,000 samples": 10**4}
    for figure, (name, unit) in enumerate([("start", "s"), ("resume", "s"), ("memory", "MB")]):
        sets = {title: partial(processes.large_set, size, figure) for title, size in sizes.items()}
        cases[f"large-{name}"] = Case(f"A large set and a small one: {name}", unit, sets)
    for model in ("cnn", "gpt"):
        cases[f"slices-{model}"] = Case(
            f"2 ranks: the {model.upper()} in 8 slices, and under DDP in the same micro-batches",
            "ms a step",
            targets=(Target("DDP", 1 / 1.15, ours="slices"),),
            measure_all=partial(processes.two_ranks, "sliced", work=model),
        )
    for ranks in (2, 4):
        for figure, (unit, limit) in SHARDED_FIGURES.items():
            cases[f"fsdp-{ranks}-{figure}"] = Case(
                f"CPU, {ranks} ranks: a GPT of 151 million parameters, {figure}",
                unit,
                targets=(Target("plain FSDP2", 1 / limit),) if limit else (),
                measure_all=partial(_sharded_figure, ranks, figure),
            )
    for ranks in (1, 2):
        starts = {name: partial(processes.first_step, name, ranks) for name in (OURS, "Lightning")}
        title = f"Start to first step, {ranks} CPU rank{'s' * (ranks > 1)}"
        cases[f"start-{ranks}"] = Case(title, "s", starts, (Target("Lightning", 1),))
    return cases


def _save_case(device: str) -> Case:
    contenders = {
        OURS: partial(processes.our_save, device),
        "torch.save, fsync": partial(processes.plain_save, device, False),
        "torch.save, fsync, a copy as the best": partial(processes.plain_save, device, True),
    }
    return Case(f"Saving 1 GB from the {'GPU' if device == 'cuda' else 'CPU'}", "s", contenders)


def gpu_cases() -> dict[str, Case]:
    cnn = Work("cnn", (1, 28, 28), 128, PAST_FIRST_LOG, steps=320, device="cuda")
    resnet18 = Work("resnet18", (3, 32, 32), 256, warmup=20, steps=100, device="cuda")
    resnet50 = Work("resnet50", (3, 224, 224), 128, warmup=8, steps=30, device="cuda")
    epoch = replace(cnn, source="fashion", augment=True, steps=EPOCH)
    workers = sorted({min(count, max((os.cpu_count() or 1) - 2, 1)) for count in (4, 8, 14)})
    return {
        "gpu-cnn": Case(
            "GPU: two-conv CNN, 128 x 1 x 28 x 28",
            "ms a step",
            _loops(cnn),
            (Target("Lightning", 8), Target("hand-captured graph", 1 / 1.25)),
        ),
        "gpu-resnet18": Case(
            "GPU: ResNet-18, 256 x 3 x 32 x 32",
            "ms a step",
            _loops(resnet18)
            | {f"{OURS}, compiled": partial(ours, resnet18, "trainer.compile=true")},
            (Target("Lightning", 5.5), Target("Lightning", 7, f"{OURS}, compiled")),
        ),
        "gpu-resnet50": Case(
            "GPU: ResNet-50, 128 x 3 x 224 x 224",
            "ms a step",
            _loops(resnet50),
            (Target("bare loop", 1 / 1.02),),
        ),
        "gpu-epoch": Case(
            "GPU: CNN, a Fashion-MNIST epoch with shifts and flips",
            "ms a step",
            {
                OURS: partial(ours, epoch),
                f"{OURS}, with a validation and a save": partial(ours, epoch, validate=True),
                **{
                    f"Lightning, {count} workers": partial(lightning, epoch, count)
                    for count in workers
                },
            },
            tuple(Target(f"Lightning, {count} workers", 10) for count in workers),
        ),
        "gpu-save": _save_case("cuda"),
    }
