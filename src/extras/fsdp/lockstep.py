"""Under FSDP, every rank must run the same blocks in the same order. This names one that does not.

Unchecked, such ranks would hang, or worse, mix the shards of two blocks of equal size. So before
each of FSDP's collectives, a rank posts what it is for. It waits for the others' posts only if its
own differs from the step before. If the ranks part ways, at least one of them is such a rank.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...utils import activity, distributed, seeding, torch_private
from ...utils.errors import RunFailed
from . import fsdp_private

Post = list[float]
GATHER, REDUCE, END = range(3)
_VERBS = {GATHER: "needs the weights of", REDUCE: "has finished the backward pass of"}


class Lockstep:
    def __init__(self, units: Sequence[str], weights: Sequence[str]) -> None:
        self.units, self.weights = list(units), list(weights)  # names, for the message
        self.is_in_loss = False
        self.begin([])

    def begin(self, expected: list[Post]) -> None:
        """`expected` is what `finish` returned for this phase in the step before."""
        self.expected = expected
        self.posts: list[Post] = []
        self.under_way: list[Callable[[], list[Post]]] = []

    def post(self, kind: int, unit: int, without_gradient: Sequence[str] = ()) -> None:
        if self.is_in_loss and fsdp_private.is_in_backward_pass():
            raise own_backward()
        post: Post = [kind, unit, -1, 0]
        if without_gradient:
            post[2:] = self.weights.index(without_gradient[0]), seeding.derive(*without_gradient)
            post[3] %= 2**52  # a float64 holds this exactly
        self.under_way.append(distributed.start_all_gather(post))
        place = len(self.posts)
        self.posts.append(post)
        if self.expected[place : place + 1] != [post]:
            self._compare()

    def finish(self, without_gradient: Sequence[str]) -> list[Post]:
        self.post(END, 0, without_gradient)
        self._compare()
        return self.posts

    def _compare(self) -> None:
        with activity.timed("waiting"):
            while self.under_way:
                first, *others = self.under_way.pop(0)()
                for rank, post in enumerate(others, 1):
                    if post != first:
                        raise RunFailed(
                            f"In step {activity.current.step}, the loss skips modules on some "
                            f"ranks only, which FSDP cannot do.\n  Rank 0 {self._told(first)}.\n"
                            f"  Rank {rank} {self._told(post)}.\nRun every module on every rank, "
                            "and multiply what is not wanted by 0. Or set trainer.strategy=ddp."
                        )

    def _told(self, post: Post) -> str:
        kind, unit, weight, _ = map(int, post)
        text = "has finished the step" if kind == END else f"{_VERBS[kind]} {self.units[unit]}"
        return text if weight < 0 else f"{text}, with no gradient for {self.weights[weight]}"


def own_backward() -> RunFailed:
    return RunFailed(
        "The loss calls backward() or torch.autograd.grad through sharded weights, which FSDP "
        "cannot do. Set trainer.strategy=ddp."
    )


class _Collective:
    """What FSDP's `set_custom_all_gather` and `set_custom_reduce_scatter` take."""

    def __init__(self, announce: Callable[[], None]) -> None:
        self.announce = announce

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        self.announce()
        with activity.timed("waiting"):
            return torch_private.all_gather_into(output_tensor, input_tensor, group, async_op)


class ReduceScatter(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: Any,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> Any:
        self.announce()
        with activity.timed("waiting"):
            return fsdp_private.reduce_scatter(output_tensor, input_tensor, op, group, async_op)
