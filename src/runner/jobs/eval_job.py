"""Scores a checkpoint on one split, and writes a prediction for each sample."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ...engine import kernels, precision
from ...engine.data import Data, Plan, Split, is_sharded
from ...engine.evaluation import Evaluator, Scores
from ...engine.skipped import Skipped
from ...engine.task import Task
from ...loading import stream_checks
from ...utils import activity, checkpoint_file, distributed, files, signals
from ...utils.errors import Failure, Refused, RunFailed
from ...utils.logging.console import console, open_log, say, short, warn
from ...utils.logging.folder import Folder
from ...utils.run_folder import FORMAT, RunFolder
from .. import build, sections
from .. import config as configs
from ..preflight import Trial
from ..sections import BUILDING
from . import code_archive, held_out, messages
from .job import Job
from .run_data import check_ranks_agree

COLUMN_LIMIT = 100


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
        ranks = self.describe_ranks()
        run_dir = distributed.on_rank_zero("naming the folder", lambda: self.config["run_dir"])
        config = self.config = self.config | {"run_dir": run_dir}
        folder = RunFolder(run_dir)
        check_output(folder)
        self.folder = folder
        with activity.slow(BUILDING):
            saved = checkpoint_file.read(Path(config["ckpt"]), verify=False)  # done before launch
            name, split, others = held_out.choose(config, saved)
            stream_checks.check({name: split}, sections.plan(config, sections.CPU))
            check_ranks_agree(config, Data({"train": split}))
        strategy = build.strategy_for(config, sections.plan(config, self.device))
        task = build.restored_task(config, saved["data"]["info"], strategy, saved)
        if len(set(distributed.all_gather_object(saved["step"]))) > 1:
            raise Refused(f"A live run replaced {config['ckpt']} just now. Try again.")
        say(f"Evaluating step {saved['step']} of {short(Path(config['ckpt']))} on {ranks}")
        if distributed.rank() == 0:
            run = RunFolder(Path(config["ckpt"]).parent.parent)
            code_archive.name_changed_files(run, saved["step"], self.request)
        dtype = precision.dtype(self.trainer, self.device)
        kernels.settle_fp32(self.device)
        messages.other_precision(self.trainer, self.device, saved)
        if limit := self.trainer.eval_samples:
            warn(f"Only the first {limit} samples count. For all, set trainer.eval_samples=null.")
        evaluator = Evaluator(strategy.plan, dtype, strategy)
        if distributed.world_size() > 1:
            with strategy.whole_weights(task):
                trial = Trial(config, task, evaluator)
                trial.look_for_state({name: split})
                left_a_trace = trial.left_a_trace()
            if left_a_trace:
                del task, trial
                task = build.restored_task(config, saved["data"]["info"], strategy, saved)
        scores = evaluator.score(task, split, name)
        assert scores is not None
        if split.parts and (weighed := evaluator.score_all(task, {name: split})):
            scores = replace(scores, metrics=weighed.metrics)  # the first pass gave the predictions
        Skipped(sample_limit=evaluator.plan.skip_unreadable).add(scores.unreadable)

        def write() -> None:
            folder.path.mkdir(parents=True, exist_ok=True)
            # The summary comes first, so that a full disk still leaves room to say "failed".
            folder.update_summary(format=FORMAT, status="running", checkpoint=config["ckpt"])
            _write_predictions(folder.predictions, task, split, scores, evaluator.plan)
            self._write(folder, scores, saved["step"])
            say(f"  {name}  {messages.scores(scores.metrics, name)}")
            say(f"  summary.json and predictions.csv are in {short(folder.path)}")
            if config["split"] is None and set(others) - {"val", "test"}:
                say(f"  To score another set, add split={' or split='.join(others)}")

        with strategy.whole_weights(task):
            distributed.on_rank_zero("writing the predictions", write)
        open_log(folder.log)  # for what the task has printed
        console.log = None
        return str(folder.path)

    def _write(self, folder: RunFolder, scores: Scores, step: int) -> None:
        configs.write(folder.config, self.config)
        Folder(folder).log(step, scores.media)
        folder.update_summary(
            status="finished",
            reason=None,
            step=step,
            world_size=distributed.world_size(),
            metrics=scores.metrics,
        )

    def abandon(self, failure: Failure, arose_here: bool) -> None:
        if self.folder is not None and arose_here and isinstance(failure, RunFailed):
            with suppress(OSError):
                self.folder.path.mkdir(parents=True, exist_ok=True)
            self.folder.mark(failure, format=FORMAT, checkpoint=self.config["ckpt"], metrics={})


def _write_predictions(path: Path, task: Task, split: Split, scores: Scores, plan: Plan) -> None:
    assert scores.places is not None
    knows_places = split.keeps_order or (plan.eval_batch_size == 1 and not is_sharded(split))
    if not knows_places:
        cause = (
            "A sharded stream has no order" if is_sharded(split) else "collate may reorder a batch"
        )
        other = "" if is_sharded(split) else ", or set data.eval_batch_size=1"
        warn(f"{cause}, so predictions.csv has no index. Return your own ids as Rows{other}.")
    columns: dict[str, Any] = {"index": scores.places.tolist()} if knows_places else {}
    samples = len(scores.places)
    with distributed.as_one_process():
        predictions = task.predictions(scores.rows)
    for title, column in predictions.items():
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
    if split.paths is not None and knows_places:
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
