"""What a run tells its user."""

import shlex
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...engine import kernels, modes, precision
from ...engine.config import TrainerConfig
from ...engine.state import State
from ...engine.stopping import StopDecision
from ...utils.logging.console import number, say, short, warn
from ...utils.metric_names import is_further_training, is_held_out, is_test, split_of, usual_mode
from ...utils.run_folder import RunFolder
from ..build import Components
from ..config import Config, quoted, schema
from .existing_run import Changes, listed


def opening(config: Config, ranks: str, built: Components) -> None:
    trainer, device, model = built.trainer, built.plan.device, built.task.model
    if trainer.device == "auto" and device.type == "cpu":
        hint = " For Apple's GPU, set trainer.device=mps." if torch.mps.is_available() else ""
        warn(f"NO GPU: CUDA is not available here, so this runs on {ranks}.{hint}")
    for name in ("early_stop", "checkpoint", "schedule"):
        monitor, mode = ((config.get(name) or {}).get(key, "") for key in ("monitor", "mode"))
        if mode and usual_mode(monitor) not in (None, mode):
            worst = "lowest" if mode == "min" else "highest"
            warn(f"{name}.mode is {mode}, so the {worst} {monitor} counts as best. Is that meant?")

    sizes = []
    for name, split in built.data.splits.items():
        if name == "train" or is_further_training(name) or is_held_out(name):
            sizes.append(f"a stream of {name}" if split.size is None else f"{split.size:,} {name}")
        elif name != "all":
            warn(f"The split {name} is not scored. For that, name it val_{name} or test_{name}.")
    parameters = sum(weight.numel() for weight in model.parameters())
    say(f"Run {short(Path(config['run_dir']))}")
    say(f"{type(model).__name__} with {parameters:,} parameters; {', '.join(sizes)} samples")
    steps = f"{built.state.total:,} steps of {built.plan.batch_size} samples"
    numbers = precision.name(trainer, device)
    if numbers == "fp32" and device.type == "cuda":
        numbers += f", {'with' if kernels.uses_tf32() else 'without'} TF32"
    say(f"{steps} on {ranks}, in {numbers}")
    if frozen := [name for name, _ in modes.frozen_in_eval_mode(built.task)]:
        more = f" and {len(frozen) - 4} more" if frozen[4:] else ""
        say(f"Frozen, and kept in eval mode: {', '.join(frozen[:4])}{more}")
    for step, waiting in sorted(built.learner.freezing.thaws.items()):
        say(f"{sum(w.numel() for w in waiting):,} parameters start to train after step {step:,}")
    for scheduler in (rate.scheduler for rate in built.state.rates if rate.scheduler):
        if scheduler.follows_validation:
            say(f"{scheduler.name} is stepped at each validation, with {scheduler.monitor}")
        else:
            say(f"{scheduler.name} is stepped after each optimizer step, not once an epoch")
    if not built.validator.splits:
        warn("There is no validation set, so the last checkpoint stands for the best.")


def resuming(state: State, checkpoint: Path, changes: Changes) -> None:
    if state.outcome:
        more = "early_stop.patience" if state.outcome == "early_stopped" else "trainer.max_steps"
        say(f"Nothing to train: the run has {_ended(state.outcome)}. Raise {more} for more.")
    else:
        say(f"Resuming at step {state.step}, from {checkpoint.name}.")
    if changes:
        warn(f"These settings have changed, and apply from now on:{listed(changes)}")


def already_done(folder: RunFolder, changes: Changes) -> None:
    say(f"Nothing to train: this run has already {_ended(folder.read_summary()['status'])}.")
    if changes:
        warn(f"So these changes have no effect:{listed(changes)}")
    closing(folder)


def _ended(status: str) -> str:
    return "stopped early" if status == "early_stopped" else status


def reason(config: Config, status: str, decision: StopDecision | None) -> str:
    if status == "early_stopped":
        stop = config["early_stop"]
        return (
            f"Stopped early: {stop['monitor']} has not improved in {stop['patience']} validations."
        )
    if decision is None:
        return f"Finished: reached trainer.{schema.length_key(config)}."
    cause = signal.Signals(decision.signal).name if decision.signal else "trainer.max_time"
    return f"Interrupted by {cause}, and saved."


def other_precision(trainer: TrainerConfig, device: torch.device, saved: Mapping[str, Any]) -> None:
    now = precision.name(trainer, device)
    then = saved.get("precision", saved["config"]["trainer"]["precision"])
    if trainer.precision == "auto" and then not in (now, "auto"):
        warn(
            f"trainer.precision=auto means {now} here, but the checkpoint was trained in {then}, "
            f"so the numbers will differ a little. To keep that, set trainer.precision={then}."
        )


def closing(folder: RunFolder) -> None:
    summary = folder.read_summary()
    say(f"\n{summary['reason']}\n  step  {summary['step']}")
    if summary.get("weights_hash"):
        say(f"  hash  {summary['weights_hash']}, of the weights at that step")
    best = summary["best"]
    if best and best["monitor"] is None:
        say(f"  last  {short(folder.path / best['path'])}")
    elif best:
        value = f"{best['monitor']} {number(best['value'])} at step {best['step']}"
        say(f"  best  {value}: {short(folder.path / best['path'])}")
    for split in dict.fromkeys(split_of(name) for name in summary["metrics"] if is_test(name)):
        say(f"  {split}  {scores(summary['metrics'], split)}")
    if skipped := summary.get("skipped"):
        counts = f"{len(skipped['steps'])} steps and {len(skipped['samples'])} samples"
        say(f"  skipped  {counts}: summary.json lists them")
    if (speed := summary.get("speed")) and speed["samples_per_second"]:
        _show_speed(speed)


def _show_speed(speed: Mapping[str, Any]) -> None:
    shares = ", ".join(f"{speed[f'{n}_share']:.0%} {n}" for n in ("data", "validation", "saving"))
    memory = f"{speed['peak_memory_gib']:.1f} GiB"
    if "peak_gpu_memory_gib" in speed:
        memory += f", and {speed['peak_gpu_memory_gib']:.1f} GiB on a GPU"
    say(f"  speed {speed['samples_per_second']:,.0f} samples/s; {shares}; peak memory {memory}")
    if "tokens_per_second" in speed:
        mfu = f", which is an MFU of {speed['mfu']:.1%}" if "mfu" in speed else ""
        say(f"        {speed['tokens_per_second']:,.0f} tokens/s{mfu}")
    if "slowest_rank" in speed:
        who = f"rank {speed['slowest_rank']} on {speed['slowest_host']}"
        say(
            f"        the slowest is {who}: it works {speed['slowest_by']:.0%} longer than the rest"
        )
    if speed.get("bound_by_launches"):
        say("        The GPU mostly waits for Python. The extra `cuda_graph` can help.")


def how_to_resume(folder: RunFolder, command: str) -> None:
    """`command` is a shell command or a Python call. Without one, nothing is said."""
    quote = repr if command.startswith("fit(") else shlex.quote
    if command:
        override = quote(f"resume={quoted(str(folder.path))}")
        say(f"Resume with: {command.replace('resume={}', override)}")


def scores(metrics: Mapping[str, float], split: str) -> str:
    own = {k.removeprefix(f"{split}/"): v for k, v in metrics.items() if k.startswith(f"{split}/")}
    return "  ".join(f"{name} {number(value)}" for name, value in own.items())
