"""Scores a checkpoint on one split, and writes a prediction for each sample."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ...engine import precision, weights
from ...engine.data import Data, Split
from ...engine.evaluation import Evaluator, Scores
from ...engine.skipped import Skipped
from ...engine.task import Task
from ...utils import activity, checkpoint_file, distributed, files, signals
from ...utils.errors import Failure, Refused, RunFailed
from ...utils.logging.console import console, open_log, say, short, warn
from ...utils.logging.folder import Folder
from ...utils.metric_names import is_held_out, is_test, is_validation
from ...utils.run_folder import FORMAT, RunFolder
from .. import build
from .. import config as configs
from . import messages
from .job import Job
from .preflight import Trial

COLUMN_LIMIT = 100
SOURCE_KEYS = ("_target_", "root", "labels", "train")  # of `data`: they say where it comes from


def check_output(folder: RunFolder) -> None:
    """An earlier evaluation may be replaced. Nothing else may."""
    taken = (folder.record, folder.summary, folder.config, folder.predictions)
    if folder.path.is_file() or (
        any(path.exists() for path in taken) and "checkpoint" not in folder.read_summary()
    ):
        raise Refused(f"{folder.path} holds other results. Choose another run_dir.")


class EvalJob(Job):
    folder: RunFolder | None = None

    def run(self) -> str:
        with signals.interruptible():
            return self._evaluate()

    def _evaluate(self) -> str:
        config, ranks = self.config, self.describe_ranks()
        folder = RunFolder(distributed.on_rank_zero("naming the folder", lambda: config["run_dir"]))
        check_output(folder)
        self.folder = folder
        with activity.slow("building the data and the model"):
            saved = checkpoint_file.read(Path(config["ckpt"]), verify=False)  # done before launch
            data = build.data(config, saved["data"]["info"])
            _check_classes(saved["data"]["info"], data.info)
            name = _choose_split(config, saved, data)
            task = self._restored_task(saved)
        if len(set(distributed.all_gather_object(saved["step"]))) > 1:
            raise Refused(f"A live run replaced {config['ckpt']} just now. Try again.")
        say(f"Evaluating step {saved['step']} of {short(Path(config['ckpt']))} on {ranks}")
        split, dtype = data.splits[name], precision.dtype(self.trainer, self.device)
        if limit := self.trainer.eval_samples:
            warn(f"Only the first {limit} samples count. For all, set trainer.eval_samples=null.")
        # New data has no splits of its own: all of it is held out, so it is a test set.
        name = "test" if name == "all" and config["split"] is None else name
        evaluator = Evaluator(build.plan(config, self.device), dtype)
        if distributed.world_size() > 1:
            trial = Trial(config, task, evaluator)
            trial.look_for_state({name: split})
            if trial.left_a_trace():
                del task, trial
                task = self._restored_task(saved)
        scores = evaluator.score(task, split, name)
        assert scores is not None
        Skipped(sample_limit=evaluator.plan.skip_unreadable).add([], scores.unreadable)

        def write() -> None:
            self._write(folder, scores, saved["step"])
            _write_predictions(folder.predictions, task, split, scores)
            say(f"  {name}  {messages.scores(scores.metrics, name)}")
            say(f"  summary.json and predictions.csv are in {short(folder.path)}")
            others = [each for each in data.splits if is_held_out(each) and each != name]
            if config["split"] is None and set(others) - {"val", "test"}:
                say(f"  To score another set, add split={' or split='.join(others)}")

        distributed.on_rank_zero("writing the predictions", write)
        open_log(folder.log)  # for what the task has printed
        console.log = None
        return str(folder.path)

    def _restored_task(self, saved: Mapping[str, Any]) -> Task:
        with activity.slow("building the data and the model"):
            task = build.task(self.config, saved["data"]["info"], self.device, restoring=True)
            weights.restore(task, saved)
        return task

    def _write(self, folder: RunFolder, scores: Scores, step: int) -> None:
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.update_summary(
            format=FORMAT,
            status="finished",
            reason=None,
            checkpoint=self.config["ckpt"],
            step=step,
            world_size=distributed.world_size(),
            metrics=scores.metrics,
        )
        configs.write(folder.config, self.config | {"run_dir": str(folder.path)})
        Folder(folder).log(step, scores.media)

    def abandon(self, failure: Failure, arose_here: bool) -> None:
        if self.folder is not None and arose_here and isinstance(failure, RunFailed):
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self.folder.update_summary(format=FORMAT, checkpoint=self.config["ckpt"], metrics={})
            self.folder.mark(failure)


def _check_classes(trained: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for fact in ("input_shape", "classes", "vocabulary"):
        if fact in trained and fact in given and list(trained[fact]) != list(given[fact]):
            raise Refused(
                f"This data does not fit the checkpoint: its {fact} is {str(given[fact])[:200]}, "
                f"and the model was trained on {str(trained[fact])[:200]}."
            )


def _choose_split(config: configs.Config, saved: Mapping[str, Any], data: Data) -> str:
    then, sizes = saved["config"]["data"], saved["data"]["sizes"]
    elsewhere = any(config["data"].get(key) != then.get(key) for key in SOURCE_KEYS)
    resized = any(split.size != sizes.get(name, split.size) for name, split in data.splits.items())
    other = data.fingerprint != saved["data"]["fingerprint"] if data.fingerprint else resized
    if other and not elsewhere:
        if "all" in data.splits and config["split"] != "all":
            raise Refused(
                "The data has changed since training, so the train/val/test split would change, "
                "and mix in training samples. Restore it, or evaluate the new samples on their own."
            )
        warn("The data has changed since training, so the scores may differ from the run's.")
    new = elsewhere and (other or not data.fingerprint)
    defaults = ["all", "test", "val"] if new else ["test", "val"]
    defaults += [*filter(is_test, data.splits), *filter(is_validation, data.splits)]
    wishes = [config["split"]] if config["split"] else defaults
    for name in wishes:
        if name in data.splits and data.splits[name].size != 0:
            return name
    raise Refused(
        f"The data has no split {wishes[0]!r}. Set split= to one of {', '.join(data.splits)}."
    )


def _write_predictions(path: Path, task: Task, split: Split, scores: Scores) -> None:
    assert scores.places is not None
    columns: dict[str, Any] = {"index": scores.places.tolist()}
    samples = len(scores.places)
    for title, column in task.predictions(scores.rows).items():
        if len(column) != samples:
            raise RunFailed(
                f"predictions() gives {len(column)} values of {title!r} for {samples} samples."
            )
        if not isinstance(column, Tensor):
            columns[title] = list(map(_cell, column))
        elif (width := column[0].numel()) > COLUMN_LIMIT:
            warn(f"predictions.csv leaves out {title}, which is over {COLUMN_LIMIT} numbers wide.")
        else:
            titles = [title] if width == 1 else [f"{title}_{place}" for place in range(width)]
            columns |= dict(zip(titles, column.reshape(samples, width).T.tolist(), strict=True))
    if split.paths is not None:
        columns["path"] = [split.paths[place] for place in scores.places]
    files.write_csv(path, list(columns), zip(*columns.values(), strict=True))


def _cell(item: Any) -> Any:
    """A tensor, list or dict is written as JSON."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    if isinstance(item, Tensor | np.ndarray):
        item = item.tolist()
    if isinstance(item, list | tuple | dict):
        return json.dumps(item, default=plain, ensure_ascii=False)
    return item
