"""`data.train_NAME`: each step gets a batch of every training set, in a dict."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from ..engine.data import Batch, Incomplete, NoSamples, Plan, Split, close
from ..utils import seeding
from ..utils.errors import RunFailed
from .sampling import sized


@dataclass(eq=False)
class Together(Split):
    """An epoch is one of `train`. Each of the others has its own order, and its own epochs."""

    train: Split
    others: Mapping[str, Split]
    batch_sizes: Mapping[str, int]  # of the others

    def __post_init__(self) -> None:
        self.size = self.train.size

    def steps_per_epoch(self, plan: Plan) -> int | None:
        return self.train.steps_per_epoch(plan)

    def train_batches(self, plan: Plan, start: int) -> Iterator[list[Batch]]:
        with ExitStack() as stack:
            sources, sizes = {}, {}
            for name, split in {"train": self.train, **self.others}.items():
                own = plan
                if name != "train":
                    seed = seeding.derive(plan.seed, name)
                    own = replace(plan, batch_size=self.batch_sizes[name], seed=seed)
                sources[name] = split.train_batches(own, start)
                sizes[name] = own.sizes()
                stack.callback(close, sources[name])
            while True:
                pieces = [map(sized, next(each), sizes[name]) for name, each in sources.items()]
                yield [_joined(dict(zip(sources, each))) for each in zip(*pieces)]  # noqa: B905

    def eval_batches(self, plan: Plan) -> Iterator[tuple[int, Batch]]:
        return self.train.eval_batches(plan)


def _joined(pieces: Mapping[str, Incomplete]) -> Incomplete:
    if empty := [name for name, piece in pieces.items() if piece.batch is NoSamples]:
        raise RunFailed(
            f"A rank has no sample of {empty[0]} in this step, but the loss needs every set. Raise "
            "that set's batch size, or take out its samples that are None or unreadable."
        )
    unreadable = dict(pieces["train"].unreadable)
    for name in pieces.keys() - {"train"}:
        unreadable |= {f"{sample} ({name})": why for sample, why in pieces[name].unreadable.items()}
    batch = {name: piece.batch for name, piece in pieces.items()}
    return Incomplete(batch, pieces["train"].kept, unreadable)
