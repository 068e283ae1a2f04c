"""Tries a batch, to refuse at once what would otherwise fail an epoch or a queue later."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from ...engine import precision
from ...engine.data import Plan, Split, validation_splits
from ...engine.evaluation import eval_mode, evaluate_all
from ...engine.task import Task
from ...utils import distributed
from ...utils.errors import Refused, RunFailed, did_you_mean
from ...utils.logging.console import warn
from ...utils.metrics import Mean
from .. import build
from ..config import Config, schema

WITHOUT_VALIDATION = {"early_stop": "'~early_stop'", "schedule": "another schedule="}


def check_monitors(config: Config, task: Task, splits: Mapping[str, Split], plan: Plan) -> None:
    """Evaluates one batch of each set. Only a metric from `score` needs a whole validation."""
    sections = {name: config.get(name) or {} for name in ("early_stop", "schedule", "checkpoint")}
    monitors = {name: part["monitor"] for name, part in sections.items() if "monitor" in part}
    if not splits:
        for section in monitors.keys() & WITHOUT_VALIDATION:
            raise Refused(
                f"{section}.monitor is {monitors[section]}, but the data has no validation set. "
                f"Give it one, or add {WITHOUT_VALIDATION[section]}."
            )
        return
    dtype = precision.dtype(schema.trainer(config), plan.device)

    def means_of_one_batch(name: str) -> list[str]:
        for _, batch in splits[name].eval_batches(build.single_process_plan(config, plan.device)):
            with eval_mode(task), precision.autocast(plan.device, dtype):
                outputs = task.evaluate(batch)
            return [f"{name}/{key}" for key, value in outputs.items() if isinstance(value, Mean)]
        return []

    reported = distributed.on_rank_zero(
        "trying a validation batch",
        lambda: [metric for name in splits for metric in means_of_one_batch(name)],
    )
    if not set(monitors.values()) <= set(reported):
        scores = evaluate_all(task, splits, plan, dtype)
        assert scores is not None
        reported += [name for name in scores.metrics if name not in reported]
    for section, monitor in monitors.items():
        if monitor not in reported:
            raise Refused(
                f"{section}.monitor is {monitor}, which the validation does not report."
                f"{did_you_mean(monitor, reported)} It reports {', '.join(reported)}."
            )


def run_preflight(config: Config, *, for_search: bool = False) -> None:
    """Tries the set-up here on the CPU, before a queue or a sweep spends hours on it."""
    cpu = torch.device("cpu")
    try:
        data = build.training_data(config)
        splits = validation_splits(data)
        if for_search and not splits:
            raise Refused("A search needs a validation set to compare its trials. Give it one.")
        plan = build.single_process_plan(config, cpu)
        plan = replace(plan, eval_samples=plan.eval_batch_size)
        task = build.new_task(config, data, cpu)
        build.callbacks(config, data.info)
        build.tracker(config, Path(config["run_dir"]), run_id="", step=0)  # it is not opened
        with suppress(RunFailed):  # `score` may need more than one batch
            check_monitors(config, task, splits, plan)
    except Refused:
        raise
    except Exception as error:  # it may work where the job runs
        warn(f"The set-up could not be tried here ({type(error).__name__}: {error}).")
