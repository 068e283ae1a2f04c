"""Adds up the slices' gradients in one fixed order, on any number of ranks.

Floats round, so (a + b) + c may differ from a + (b + c). An all-reduce adds in an order that
depends on the number of ranks. Here the order is a binary tree over the slices. With 8 slices on 3
ranks, which hold slices 0-1, 2-4 and 5-7:

    ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7))
      rank 0    rank 1      1   2     rank 2

Each rank adds up the whole subtrees that it holds: rank 1 gets (2 + 3) and 4. Then every rank
finishes the tree for one shard of the numbers, and all ranks collect the shards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from ...utils import activity, distributed, torch_private
from .torch_private import add_all_, copy_all_

ALIGNMENT = 64  # elements. A kernel may add in another order if its tensor begins elsewhere

Node = tuple[int, int]  # the subtree over the slices from the first number up to the second


def children(node: Node) -> tuple[Node, Node]:
    """The left child takes the largest power of two that leaves something for the right one."""
    start, end = node
    middle = start + 2 ** ((end - start - 1).bit_length() - 1)
    return (start, middle), (middle, end)


def subtrees(node: Node, own: range) -> list[Node]:
    """The largest subtrees below `node` that lie within `own`, from left to right."""
    start, end = node
    if end <= own.start or start >= own.stop:
        return []
    if own.start <= start and end <= own.stop:
        return [node]
    return [found for child in children(node) for found in subtrees(child, own)]


@dataclass(frozen=True)
class _Sum:
    """Room for one gradient of every weight."""

    flat: list[Tensor]  # one tensor for each dtype
    views: list[Tensor]  # of those: one for each weight, in its shape


class TreeSum:
    def __init__(self, like: Sequence[Tensor], slices_by_rank: Sequence[range], rank: int) -> None:
        self.like, self.ranks, self.rank = like, len(slices_by_rank), rank
        self.root = 0, slices_by_rank[-1].stop
        self.nodes = [subtrees(self.root, own) for own in slices_by_rank]  # by rank
        self.first = slices_by_rank[rank].start
        self.sums: list[_Sum] = []  # made when they are first needed, and then used again
        self.received: dict[tuple[int, int], Tensor] = {}
        self.stack: list[Node] = []  # what the first entries of `sums` hold now

    def add(self, number: int, gradients: list[Tensor | None]) -> None:
        """Takes the gradients of this rank's next slice."""
        if number == self.first:
            self.stack = []
        pairs = zip(gradients, self.like, strict=True)
        terms = [torch.zeros_like(like) if given is None else given for given, like in pairs]
        before, self.stack = self.stack, subtrees(self.root, range(self.first, number + 1))
        depth = len(self.stack) - 1
        if depth == len(before):  # the slice begins a new subtree
            copy_all_(self._sum(depth).views, terms)
            return
        # It completes one or more subtrees, from the smallest to the largest.
        add_all_(self.sums[len(before) - 1].views, terms)
        for level in range(len(before) - 1, depth, -1):
            add_all_(self.sums[level - 1].flat, self.sums[level].flat)

    def total(self) -> _Sum:
        """A collective. The sum over all slices, which stays valid until the next `add`."""
        for kind, result in enumerate(self.sums[0].flat if self.ranks > 1 else ()):
            shards = self._exchange(kind)
            with activity.timed("waiting"):
                own = _as_bytes(self._finish(self.root, shards))
                torch_private.all_gather_into(_as_bytes(result), own, distributed.groups.gradients)
        return self.sums[0]

    def _exchange(self, kind: int) -> dict[Node, Tensor]:
        """Every rank's subtrees, each cut down to this rank's shard."""
        shards: dict[Node, Tensor] = {}
        size = len(self.sums[0].flat[kind]) // self.ranks
        for level in range(max(map(len, self.nodes))):
            sends = [level < len(nodes) for nodes in self.nodes]  # by rank
            own = self.sums[level].flat[kind] if sends[self.rank] else self.sums[0].flat[kind][:0]
            if (kind, level) not in self.received:
                self.received[kind, level] = own.new_empty(sum(sends) * size)
            received, shard_bytes = self.received[kind, level], size * own.element_size()
            with activity.timed("waiting"):
                dist.all_to_all_single(
                    _as_bytes(received),
                    _as_bytes(own),
                    output_split_sizes=[shard_bytes * each for each in sends],
                    input_split_sizes=[shard_bytes * sends[self.rank]] * self.ranks,
                    group=distributed.groups.gradients,
                )
            nodes = [nodes[level] for nodes in self.nodes if level < len(nodes)]
            shards |= dict(zip(nodes, received.split(size), strict=True))
        return shards

    def _finish(self, node: Node, shards: dict[Node, Tensor]) -> Tensor:
        if node in shards:
            return shards[node]
        left, right = children(node)
        return self._finish(left, shards).add_(self._finish(right, shards))

    def _sum(self, depth: int) -> _Sum:
        if depth == len(self.sums):
            flat, views = [], {}
            for dtype in dict.fromkeys(like.dtype for like in self.like):
                places = [n for n, like in enumerate(self.like) if like.dtype == dtype]
                sizes = [_rounded_up(self.like[n].numel(), ALIGNMENT) for n in places]
                flat.append(self.like[places[0]].new_zeros(_rounded_up(sum(sizes), self.ranks)))
                for place, offset in zip(places, accumulate(sizes, initial=0), strict=False):
                    form = torch.empty_like(self.like[place], device="meta")  # channels_last too
                    views[place] = flat[-1].as_strided(form.shape, form.stride(), offset)
            self.sums.append(_Sum(flat, [views[place] for place in sorted(views)]))
        return self.sums[depth]


def _rounded_up(number: int, multiple: int) -> int:
    return -(-max(number, 1) // multiple) * multiple


def _as_bytes(tensor: Tensor) -> Tensor:
    """The collectives here only move numbers, and not every backend knows every dtype."""
    return tensor.view(torch.uint8)
