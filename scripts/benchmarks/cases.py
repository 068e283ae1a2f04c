"""Each row of the benchmark: its contenders, and the ratios that we aim for."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from . import OURS, long_run, processes, sweeps
from .contenders import accelerate, bare, captured, lightning, ours
from .work import FASHION_TRAIN, Work

GRAPH = "hand-captured graph"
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
    loops |= {GRAPH: captured} if work.device == "cuda" else {}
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


@cache
def _long_runs(repeats: int) -> list[dict[str, dict]]:
    sizes = {"a million lines": 10**6, "ten lines": 10}
    return [{name: long_run.measure(n) for name, n in sizes.items()} for _ in range(repeats)]


@cache
def _many_trials(repeats: int) -> list[dict[str, dict]]:
    grids = {"1,000 trials": (100, 10), "4 trials": (2, 2)}
    return [
        {name: sweeps.many_trials(*grid) for name, grid in grids.items()} for _ in range(repeats)
    ]


def _sweep_cases() -> dict[str, Case]:
    names = OURS, sweeps.ONE_BY_ONE, sweeps.SHELL, sweeps.XARGS, sweeps.JOBLIB
    trials = 4 * sweeps.CORES
    cases = {
        "sweep-parallel": Case(
            f"{trials} trials of 3,000 steps, on {sweeps.CORES} cores",
            "s",
            {name: partial(sweeps.whole_sweep, name, trials, 3000) for name in names},
            (Target(sweeps.ONE_BY_ONE, 0.9 * sweeps.CORES), Target(sweeps.JOBLIB, 1)),
        ),
        "sweep-overhead": Case(
            "A further trial of one step",
            "s",
            {name: partial(sweeps.further_trial, name) for name in names[1:3]},
        ),
    }
    for figure in ("planning", "planning-memory", "table", "table-memory"):
        title, unit = f"A large sweep: {figure}", "MB" if "memory" in figure else "s"
        measure = partial(_figure, _many_trials, figure)
        cases[f"sweep-{figure}"] = Case(title, unit, measure_all=measure)
    return cases


def _figure(runs_for: Callable[[int], list[dict]], figure: str, repeats: int) -> dict[str, list]:
    runs = runs_for(repeats)
    return {name: [(r[name][figure], r[name].get("loss")) for r in runs] for name in runs[0]}


def _on_own_data(title: str, work: Work, *targets: Target) -> Case:
    loops = {OURS: ours, "bare loop": bare, "Lightning": lightning}
    contenders = {name: partial(loop, work) for name, loop in loops.items()}
    return Case(f"CPU: MLP on {title}", "ms a step", contenders, targets)


def cpu_cases(photos: Path) -> dict[str, Case]:
    folder = Work("cnn", (3, 32, 32), 32, warmup=10, steps=100, source=str(photos), workers=2)
    rows = Work("mlp", (64,), 128, PAST_FIRST_LOG, steps=600, source="rows", workers=0)
    crops = replace(rows, shape=(1, 28, 28), source="crops", warmup=10, steps=60)
    on_rows = Target("Lightning", 1 / 0.9), Target("bare loop", 1 / 1.2)
    cases = {
        "cpu-mlp": Case(
            "CPU, one thread: MLP, a Fashion-MNIST epoch",
            "ms a step",
            _loops(FASHION_MLP),
            (Target("Lightning", 1), Target("Accelerate", 1), Target("bare loop", 1 / 1.1)),
        ),
        "rows-0": _on_own_data("a Dataset of small rows", rows, *on_rows),
        "rows-2": _on_own_data("the same, with 2 workers", replace(rows, workers=2), *on_rows),
        "crops": _on_own_data("images with crops and flips", crops, Target("Lightning", 1 / 0.95)),
        "table": _on_own_data(
            "a Hugging Face table", replace(rows, source="table", steps=300), Target("Lightning", 1)
        ),
        "sweep": Case(
            "From the command to a sweep's first trial",
            "s",
            {
                "1,000 trials": partial(processes.sweep_check, 100, 10),
                "2 trials": partial(processes.sweep_check, 2, 1),
            },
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
            {OURS: partial(ours, folder), "Lightning": partial(lightning, folder)},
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
                measure_all=partial(_figure, partial(_sharded_runs, ranks), figure),
            )
    for figure in ("resume", "resume-memory", "compare", "compare-memory"):
        title, unit = f"A long metrics.jsonl: {figure}", "MB" if "memory" in figure else "s"
        cases[f"long-{figure}"] = Case(
            title, unit, measure_all=partial(_figure, _long_runs, figure)
        )
    peers = Target("Lightning", 1), Target(processes.BARE_SCRIPT, 1 / 1.3)
    for ranks in (1, 2):
        names = OURS, *(target.peer for target in peers[:ranks])
        starts = {name: partial(processes.first_step, name, ranks) for name in names}
        title = f"Start to first step, {ranks} CPU rank{'s' * (ranks > 1)}"
        cases[f"start-{ranks}"] = Case(title, "s", starts, peers[:ranks])
    return cases | _sweep_cases()


def _save_case(device: str) -> Case:
    contenders = {
        OURS: partial(processes.our_save, device),
        "torch.save": partial(processes.plain_save, device, False),
        "torch.save, fsync": partial(processes.plain_save, device, True),
    }
    title = f"The time for which a save of 1 GB from the {device.upper()} holds training"
    return Case(title, "s", contenders, (Target("torch.save", 1 / 0.2),))


def gpu_cases() -> dict[str, Case]:
    cnn = Work("cnn", (1, 28, 28), 128, PAST_FIRST_LOG, steps=320, device="cuda")
    resnet18 = Work("resnet18", (3, 32, 32), 256, warmup=20, steps=100, device="cuda")
    resnet50 = Work("resnet50", (3, 224, 224), 128, warmup=8, steps=30, device="cuda")
    epoch = replace(cnn, source="fashion", augment=True, steps=EPOCH)
    workers = max(min((os.cpu_count() or 1) - 2, 14), 1)

    def against_the_limit(title: str, work: Work) -> Case:
        compiled = {
            f"{OURS}, compiled": partial(ours, work, "trainer.compile=true"),
            f"{GRAPH}, compiled": partial(captured, work, compiled=True),
        }
        targets = Target(GRAPH, 1 / 1.1), Target(f"{GRAPH}, compiled", 1 / 1.1, f"{OURS}, compiled")
        return Case(f"GPU: {title}", "ms a step", _loops(work) | compiled, targets)

    return {
        "gpu-cnn": against_the_limit("two-conv CNN, 128 x 1 x 28 x 28", cnn),
        "gpu-resnet18": against_the_limit("ResNet-18, 256 x 3 x 32 x 32", resnet18),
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
                "hand-written loop": partial(captured, epoch),
                "Lightning, with loader workers": partial(
                    lightning, replace(epoch, workers=workers)
                ),
            },
            (Target("hand-written loop", 1 / 1.2),),
        ),
        "gpu-save": _save_case("cuda"),
    }
