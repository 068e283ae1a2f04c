"""An IterableDataset as a split. docs/data.md says what it guarantees."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from torch.utils.data import IterableDataset, default_collate, get_worker_info

from ..engine.data import Batch, Plan, Split, size_of
from ..utils import activity, seeding, signals
from ..utils.errors import RunFailed
from .generators import OwnGenerators
from .samples import BatchMaker, transformed
from .workers import LoadError, load


class StreamSplit(Split):
    """A `sharded` stream divides itself among ranks and workers. We divide any other."""

    def __init__(
        self,
        stream: IterableDataset,
        sharded: bool,
        transform: Callable | None = None,
        collate: Callable | None = None,
    ) -> None:
        self.stream, self.sharded = stream, sharded
        self.transform, self.collate = transform, collate or default_collate
        self.keeps_order = collate is None and not sharded
        # Not the stream's own: it may rely on their seeds, to divide itself among the ranks.
        self.generators = OwnGenerators(transform, collate)
        self.generators.search()

    def train_batches(self, plan: Plan, start: int) -> Iterator[list[Batch]]:
        shares = plan.shares()
        # The places in the global batch that this rank draws.
        first, end = (shares[0].start, shares[-1].stop) if self.sharded else (0, plan.batch_size)

        def batches() -> Iterator[list[Batch]]:
            # The loader takes its workers' batches in turn, and always begins with worker 0.
            info = get_worker_info()
            worker, workers = (info.id, info.num_workers) if info else (0, 1)
            samples = self._endless(plan)
            for step in count(worker, workers):
                seed = ("stream", plan.seed, step, plan.rank * self.sharded)
                seeding.seed_all(*seed)
                drawn = list(islice(samples, end - first))
                if step >= start - start % workers:
                    parts = (range(share.start - first, share.stop - first) for share in shares)
                    yield [self._batch(drawn, part, step, seed, plan) for part in parts]

        workers = self.workers(plan)
        loaded = load(_Generated(batches, plan.rank), None, plan, workers)
        try:
            wanted = islice(loaded, start % max(workers, 1), None)
            if start:  # this may take long, and there is nothing new to save yet
                with (
                    activity.slow("reading the stream up to where it was"),
                    signals.interruptible(),
                ):
                    first_batches = next(wanted)
                yield first_batches
            yield from wanted
        finally:
            loaded.close()

    def _endless(self, plan: Plan) -> Iterator[Any]:
        """A stream that runs dry starts again, so no rank ever lacks a batch."""
        for epoch in count():
            if hasattr(self.stream, "set_epoch"):
                self.stream.set_epoch(epoch)
            empty = True
            for sample in self.stream:
                empty = False
                yield sample
            if empty:
                raise RunFailed(
                    f"The training stream gives rank {plan.rank}, or one of its workers, no "
                    "sample. Use fewer ranks or a lower data.num_workers."
                )

    def eval_batches(self, plan: Plan) -> Iterator[tuple[int, Batch]]:
        def batches() -> Iterator[tuple[int, Batch]]:
            samples = islice(self.stream, plan.eval_samples)
            for number in count():
                seed = ("stream", number)
                seeding.seed_all(*seed)
                drawn = list(islice(samples, plan.eval_batch_size))
                if not drawn:
                    return
                if self.sharded or number % plan.world_size == plan.rank:
                    batch = self._batch(drawn, range(len(drawn)), number, seed, plan)
                    yield size_of(batch, len(drawn)), batch

        return load(_Generated(batches, plan.rank), None, plan, self.workers(plan))

    def workers(self, plan: Plan) -> int:
        return plan.num_workers if self.sharded else min(plan.num_workers, 1)

    def _batch(
        self, drawn: list[Any], places: range, number: int, seed: tuple, plan: Plan
    ) -> Batch:
        def read(place: int) -> Any:
            if self.transform is not None:
                seeding.seed_all(*seed, place)
                self.generators.seed(*seed, place)
            return transformed(drawn[place], self.transform)

        def name(place: int) -> str:
            shard = f" on rank {plan.rank}" if self.sharded else ""
            return f"Sample {place} in batch {number + 1}{shard}"

        maker = BatchMaker(self.collate, plan.skip_unreadable > 0)
        for place in places:
            maker.add(read, place, name)
        if plan.pieces:  # they are fixed, so what `collate` draws must not depend on the others
            seeding.seed_all(*seed, "collate", places.start)
        self.generators.seed(*seed, "collate", places.start)
        return maker.batch()


class _Generated(IterableDataset):
    def __init__(self, generate: Callable[[], Iterator[Any]], rank: int) -> None:
        self.generate, self.rank = generate, rank

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.generate()
        except Exception as error:
            yield LoadError(error, f"Rank {self.rank}, reading its stream,")
