"""Tries a batch, to refuse at once what would otherwise fail an epoch or a queue later.

A trial may change the task: it may feed a metric object, or fill a cache. Such a task is thrown
away and built again, so that training starts as if there had been no trial.
"""

from collections.abc import Mapping
from typing import Any

from ..engine.data import Split, is_sharded, what_is_left
from ..engine.evaluation import Evaluator, kept_outside_the_model
from ..engine.modes import eval_mode
from ..engine.rows import Piece
from ..engine.state import State
from ..engine.task import Task
from ..utils import distributed, seeding, torch_private
from ..utils.errors import Refused, did_you_mean
from ..utils.metrics import Metrics
from ..utils.objects.snapshot import Snapshot, copy_unless_large
from . import sections
from .config import Config

WITHOUT_VALIDATION = {"early_stop": "'~early_stop'", "schedule": "another schedule="}


def _monitors(config: Config, state: State) -> dict[str, str]:
    """By section: the metric that it follows."""
    sections = {name: config.get(name) or {} for name in ("early_stop", "schedule", "checkpoint")}
    monitors = {name: part["monitor"] for name, part in sections.items() if "monitor" in part}
    for rate in state.rates:
        if rate.scheduler and rate.scheduler.follows_validation:
            monitors["schedule"] = rate.scheduler.monitor
    return monitors


class Trial:
    """Every rank calls each method."""

    def __init__(self, config: Config, task: Task, evaluator: Evaluator) -> None:
        self.config, self.task, self.evaluator = config, task, evaluator
        self.plan = sections.single_process_plan(config, evaluator.plan.device)
        self.untouched, self.marks = self._snapshot(), self._marks()

    def _snapshot(self) -> Snapshot:
        return Snapshot.of(self.task, with_buffers=True, remember=copy_unless_large)

    def _marks(self) -> list[Any]:
        """Of what a snapshot leaves out: the weights and the hooks."""
        return [self._weight_versions(), len(torch_private.hooks(self.task))]

    def _weight_versions(self) -> dict[str, tuple[int, int]]:
        named = self.task.named_parameters("task")
        return {name: (id(weight), torch_private.times_changed(weight)) for name, weight in named}

    def left_a_trace(self) -> bool:
        changed = bool(self.untouched.changes()) or self._marks() != self.marks
        return bool(distributed.all_reduce_max([changed])[0])

    def find_caches(self, splits: Mapping[str, Split]) -> set[str]:
        """The attributes that the same batch fills again with the same values: activations."""

        def filled_anew() -> set[str]:
            split = next(iter(splits.values()))
            self._evaluate_one_batch(split)
            before = Snapshot.of(self.task, remember=copy_unless_large)
            self._evaluate_one_batch(split)
            return {c.name for c in before.replaced()} - {c.name for c in before.changes()}

        return distributed.on_rank_zero("trying a validation batch", filled_anew)

    def _evaluate_one_batch(self, split: Split) -> Metrics:
        for size, batch in split.eval_batches(self.plan):
            if size == 0:
                continue
            seeding.seed_all("trial", device=self.plan.device)
            with eval_mode(self.task):
                piece = Piece(kept=[True] * size)
                return self.evaluator.evaluate_batch(self.task, what_is_left(batch), piece)
        return {}

    def look_for_state(self, splits: Mapping[str, Split]) -> None:
        """If `evaluate` keeps anything of its batch, one rank has to see all batches."""
        if not splits or distributed.world_size() == 1:
            return
        kept, grows = distributed.on_rank_zero(
            "trying a validation batch", lambda: self._kept_by_evaluate(next(iter(splits.values())))
        )
        if grows and any(map(is_sharded, splits.values())):
            raise Refused(
                f"evaluate() adds to {grows[0]}, so it must see every batch, but the stream "
                "is sharded. Return Rows instead, and work the metric out in score()."
            )
        if kept or grows:
            self.evaluator.take_on_rank_zero([*grows, *kept][0], splits.values())

    def _kept_by_evaluate(self, split: Split) -> tuple[list[str], list[str]]:
        """What one batch changes, apart from the model's caches; and what it changes again."""
        before = self._snapshot()
        self._evaluate_one_batch(split)
        kept, before = kept_outside_the_model(self.task, before), self._snapshot()
        versions = self._weight_versions()
        self._evaluate_one_batch(split)
        written = [
            name for name, now in self._weight_versions().items() if now != versions.get(name)
        ]
        return kept, [change.name for change in before.changes()] + written

    def check_monitors(self, state: State, splits: Mapping[str, Split]) -> None:
        """Evaluates one batch of each set. Only a metric from `score` needs a whole validation."""
        monitors = _monitors(self.config, state)
        if not splits:
            for section in monitors.keys() & WITHOUT_VALIDATION:
                raise Refused(
                    f"{section}.monitor is {monitors[section]}, but the data has no validation "
                    f"set. Give it one, or add {WITHOUT_VALIDATION[section]}."
                )
            return

        def names_in_one_batch() -> list[str]:
            tried = {name: self._evaluate_one_batch(split) for name, split in splits.items()}
            return [f"{name}/{key}" for name, metrics in tried.items() for key in metrics]

        reported = distributed.on_rank_zero("trying a validation batch", names_in_one_batch)
        if not set(monitors.values()) <= set(reported):
            scores = self.evaluator.score_all(self.task, splits)
            assert scores is not None
            reported += [name for name in scores.metrics if name not in reported]
        for section, monitor in monitors.items():
            if monitor not in reported:
                raise Refused(
                    f"{section}.monitor is {monitor}, which the validation does not report."
                    f"{did_you_mean(monitor, reported)} It reports {', '.join(reported)}."
                )
