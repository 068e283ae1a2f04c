"""Takes a pass back if any rank has run out of memory, and does it again in twice the pieces."""

import gc
from collections.abc import Iterator
from contextlib import suppress

from ...engine.data import Batch, Split, close, copy_of, size_of, what_is_left
from ...engine.phases import TrainedPhase
from ...engine.step import TrainStep
from ...utils import distributed, seeding
from ...utils.errors import RunFailed
from ...utils.logging.console import say
from ...utils.metrics import Mean, Metrics
from ...utils.objects.snapshot import Snapshot
from . import roll_call
from .strategy import SummingAfterwards


class RepeatingStep(TrainStep):
    strategy: SummingAfterwards

    def batches(self, split: Split, start: int) -> Iterator[list[Batch]]:
        self.split, self.source = split, super().batches(split, start)
        try:
            while True:
                yield next(self.source)  # which `_cut_finer` replaces
        finally:
            close(self.source)

    def run(self, batches: list[Batch]) -> list[Metrics]:
        self.pieces = batches
        logged = super().run(batches)
        return [*logged, {"train/accumulate": Mean(len(batches), 1)}]  # type: ignore[arg-type]

    def backward(self, phase: TrainedPhase, batches: list[Batch]) -> list[Metrics]:
        before = Snapshot.of(self.task, with_buffers=True)
        rewind_generators = seeding.bookmark(self.device)
        while True:
            with suppress(roll_call.RanOut), roll_call.before_each_collective():
                return super().backward(phase, batches)
            phase.zero_grad()
            before.restore()
            batches.clear()
            gc.collect()  # the error has held on to the pass's tensors
            self._cut_finer()
            if batches is not self.pieces:  # a method hands in copies
                batches += map(copy_of, self.pieces)
            rewind_generators()

    def _cut_finer(self) -> None:
        """The data is asked again, since only its `collate` knows how to make a smaller batch."""
        strategy, step = self.strategy, self.strategy.steps_done
        pieces = strategy.plan.accumulate
        strategy.cut_in(2 * pieces)
        if strategy.plan.accumulate == pieces:
            raise RunFailed(
                f"Step {step + 1} runs out of memory, even in {pieces} pieces, the most that the "
                "batch size allows. Use a smaller model, smaller samples, or a larger GPU."
            )
        say(
            f"Step {step + 1} ran out of memory. From now on, each rank cuts its batch in "
            f"{strategy.plan.accumulate} pieces."
        )
        self.learner.plan, self.full_sizes = strategy.plan, strategy.plan.sizes()
        distributed.groups.to_allow_gather = strategy.to_allow_gather
        close(self.source)
        self.source = super().batches(self.split, step)
        batches = next(self.source)
        self.learner.take_note_of(batches)
        self.sizes = list(map(size_of, batches, self.full_sizes))
        self.pieces[:] = map(what_is_left, batches)  # in place, for the later passes of this step
