"""Tries a batch, to refuse at once what would otherwise fail an epoch or a queue later."""

from contextlib import suppress
from dataclasses import replace

import torch

from ...engine.data import Plan, Split
from ...engine.evaluation import eval_mode, evaluate
from ...engine.task import Task
from ...engine.update import autocast
from ...utils import distributed
from ...utils.errors import Refused, RunFailed, did_you_mean
from ...utils.logging.console import warn
from ...utils.metrics import Mean
from .. import build
from ..config import Config
from .preparation import new_task, training_data


def check_monitors(config: Config, task: Task, val: Split, plan: Plan) -> None:
    """Evaluates one batch. Only a metric that `score` gives needs a whole validation."""
    sections = {name: config.get(name) or {} for name in ("early_stop", "schedule", "checkpoint")}
    monitors = {name: part["monitor"] for name, part in sections.items() if "monitor" in part}
    dtype = build.dtype(config, plan.device)

    def averaged() -> list[str]:
        for _, batch in val.eval_batches(build.lone_plan(config, plan.device)):
            with eval_mode(task), autocast(plan.device, dtype):
                outputs = task.evaluate(batch)
            return [f"val/{key}" for key, value in outputs.items() if isinstance(value, Mean)]
        return []

    reported = distributed.on_rank_zero("trying a validation batch", averaged)
    if not set(monitors.values()) <= set(reported):
        scores = evaluate(task, val, "val", plan, dtype)
        reported += [name for name in (scores.metrics if scores else ()) if name not in reported]
    for section, monitor in monitors.items():
        if monitor not in reported:
            raise Refused(
                f"{section}.monitor is {monitor}, which the task does not report."
                f"{did_you_mean(monitor, reported)} It reports {', '.join(reported)}."
            )


def run_preflight(config: Config) -> None:
    """Tries the set-up here on the CPU, before a queue or a sweep spends hours on it."""
    cpu = torch.device("cpu")
    try:
        data = training_data(config)
        plan = build.lone_plan(config, cpu)
        plan = replace(plan, eval_samples=plan.eval_batch_size)
        task = new_task(config, data, cpu)
        with suppress(RunFailed):  # `score` may need more than one batch
            check_monitors(config, task, data.splits["val"], plan)
    except Refused:
        raise
    except Exception as error:  # it may work where the job runs
        warn(f"The set-up could not be tried here ({type(error).__name__}: {error}).")
