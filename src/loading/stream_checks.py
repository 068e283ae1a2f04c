"""Checks `data.sharded` before training, by comparing the first samples of a stream's readers.

A reader is one loader worker of one rank, or the rank itself if it has none.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from ..engine.data import Plan, Split
from ..utils import activity, distributed, seeding
from ..utils.errors import Refused
from ..utils.logging.console import warn
from . import probes
from .streams import StreamSplit
from .workers import LoadError, load

FIRST_SAMPLES = 16

Fields = dict[str, list[int]]  # by a sample's field: its digest in each of the first samples


@dataclass(frozen=True)
class _Start:
    """How a reader's stream begins, in the fields that come out the same at each read."""

    seeded: Fields  # with one seed for all readers
    fixed: Fields  # with any seed
    has_random_fields: bool


def check(splits: Mapping[str, Split], plan: Plan) -> None:
    """A collective."""
    for name, split in splits.items():
        if not isinstance(split, StreamSplit) or name == "all":
            continue
        workers = split.workers(plan)
        if plan.world_size * max(workers, 1) == 1:
            continue
        with activity.slow("comparing the ranks' first samples"):
            own = list(load(_FirstSamples(split.stream, plan.rank), None, plan, workers))
        by_rank = distributed.all_gather_object(own)
        if split.sharded:
            _check_that_all_differ(name, by_rank)
        else:
            _check_that_all_agree(name, [starts[0] for starts in by_rank])


def _check_that_all_differ(name: str, by_rank: list[list[_Start]]) -> None:
    readers = [(rank, start) for rank, starts in enumerate(by_rank) for start in starts]
    seen: dict[str, int] = {}
    for rank, start in readers:
        # In training each reader has its own seed, so a stream of pure noise is sharded enough.
        fields = start.fixed if name == "train" else start.seeded
        columns = [column for column in fields.values() if len(set(column)) > 1]
        if columns and (first := seen.get(repr(columns))) is not None:
            who = f"two workers of rank {rank}" if first == rank else f"ranks {first} and {rank}"
            problem = f"data.sharded=true, but {who} get the same samples from the {name} stream."
            fix = "Set data.sharded=false, or divide the stream among ranks and workers."
            # Labels alone may repeat in a pattern.
            if start.has_random_fields and all(len(set(c)) < len(c) for c in columns):
                warn(f"Judging by the labels alone: {problem} {fix}")
                return
            raise Refused(f"{problem} {fix}")
        seen[repr(columns)] = rank


def _check_that_all_agree(name: str, starts: list[_Start]) -> None:
    for rank, start in enumerate(starts):
        shared = start.seeded.keys() & starts[0].seeded.keys()
        is_empty = [not (each.seeded or each.has_random_fields) for each in (start, starts[0])]
        if any(start.seeded[k] != starts[0].seeded[k] for k in shared) or len(set(is_empty)) > 1:
            raise Refused(
                f"data.sharded=false, but ranks 0 and {rank} get different samples from the {name} "
                "stream, so each would drop most of its own. If the stream divides itself among "
                "ranks and workers, set data.sharded=true."
            )
    if name != "train" and starts[0].has_random_fields and not starts[0].seeded:
        warn(
            f"The {name} stream gives other samples at each read, so the ranks cannot divide it "
            "exactly. Turn its shuffling off, or give it a seed."
        )


class _FirstSamples(IterableDataset):
    def __init__(self, stream: IterableDataset, rank: int) -> None:
        self.stream, self.rank = stream, rank

    def __iter__(self) -> Iterator[Any]:
        try:
            first, again, reseeded = (self._read(seed) for seed in (0, 0, 1))
        except Exception as error:
            yield LoadError(error, f"Rank {self.rank}, reading its stream,")
            return
        seeded = {name: column for name, column in first.items() if again.get(name) == column}
        fixed = {name: column for name, column in seeded.items() if reseeded.get(name) == column}
        yield _Start(seeded, fixed, has_random_fields=len(fixed) < len(first))

    def _read(self, seed: int) -> Fields:
        seeding.seed_all("sharding", seed)
        fields: Fields = {}
        for sample in islice(copy.copy(self.stream), FIRST_SAMPLES):  # a copy counts its own epochs
            for name, value in probes.fields_of(sample).items():
                fields.setdefault(name, []).append(probes.digest(probes.content(value)))
        return fields
