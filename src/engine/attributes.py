"""What training changes in Python: in the attributes of the task, its modules and the callbacks.

A checkpoint holds whatever has changed since they were built. Each rank has its own attributes, so
where the ranks differ, it holds each one's. Scores always come from rank 0's.
"""

from collections.abc import Mapping
from typing import Any

from ..utils import distributed, torch_private
from ..utils.errors import first_few
from ..utils.logging.console import warn
from ..utils.objects import patches
from ..utils.objects.patches import Patch, is_iterator
from ..utils.objects.snapshot import Change, Snapshot, copy_unless_large
from ..utils.project import is_own
from .task import Task


class Attributes:
    """Every rank calls each method."""

    def __init__(self, task: Task, callbacks: Mapping[str, Any]) -> None:
        self.task = task
        self.callbacks = {f"callbacks.{name}": each for name, each in callbacks.items()}
        self.as_built = Snapshot.of(task, self.callbacks, remember=copy_unless_large)
        self.hooks_as_built = _count_own_hooks(task)
        self.caches: set[str] = set()  # what every forward pass fills anew: see preflight.py
        self.reported: set[str] = set()

    # ---- Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Only rank 0's is complete."""
        changes = self.as_built.changes()
        own, has_new_hooks = (
            self._encoded(changes),
            _count_own_hooks(self.task) > self.hooks_as_built,
        )
        # A flag that says "done" would keep a resumed run from making again what cannot be saved.
        owners = {change.path for change in changes if change.name in own.lost + own.resources}
        flags = [
            change.name
            for change in changes
            if isinstance(change.value, bool) and (has_new_hooks or change.path in owners)
        ]
        if flags:
            own = self._encoded([change for change in changes if change.name not in flags])
        iterators = [path for path, each in self.as_built.objects.items() if is_iterator(each)]
        self._report(own.lost + flags + iterators + ["the task's new hooks"] * has_new_hooks)

        if distributed.all_equal(own.entries):
            ranks = [own.on_cpu()] if distributed.rank() == 0 else []
        else:
            shared = distributed.on_rank_zero("saving", lambda: set(own.contents))
            ranks = distributed.gather_object(own.on_cpu(shared if distributed.rank() else ()))
        if not any(patch.entries for patch in ranks):
            return {}
        contents = {digest: value for patch in ranks for digest, value in patch.contents.items()}
        return {"attributes": {"ranks": [patch.entries for patch in ranks], "contents": contents}}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        count = len(saved.get("attributes", {}).get("ranks", ()))
        has_own = count == distributed.world_size()
        if count > 1 and not has_own:
            warn(
                f"The {count} ranks of the checkpoint differ in attributes. All now take rank 0's."
            )
        restore(self.task, saved, self.callbacks, rank=distributed.rank() if has_own else 0)

    def are_those_of(self, saved: Mapping[str, Any]) -> bool:
        """Whether every rank's task is as rank 0's was in that checkpoint."""

        def of_task(patch: Patch) -> str:
            return repr([entry for entry in patch.entries if not entry[0].startswith("callbacks.")])

        differs = of_task(self._encoded(self.as_built.changes())) != of_task(_stored(saved, 0))
        return not distributed.all_reduce_max([differs])[0]

    def _encoded(self, changes: list[Change]) -> Patch:
        return patches.encode(self.as_built, changes, self.caches)

    def _report(self, unsaved: list[str]) -> None:
        if new := sorted(set(unsaved) - self.reported):
            self.reported.update(new)
            warn(
                "No checkpoint can hold a hook, a function, an iterator or a large tensor that is "
                "not detached. A resumed run starts these anew:" + first_few(new, 3)
            )

    # ---- Validations

    def before_validation(self) -> Snapshot:
        """Lends rank 0's attributes to the others, so that no score depends on their number."""
        own = self._encoded(self.as_built.changes()) if distributed.connected() else Patch()
        if distributed.all_equal(own.entries):
            return Snapshot.of(self.task, remember=copy_unless_large)
        before = Snapshot.of(self.task, self.callbacks)
        lent = distributed.on_rank_zero("sending state", own.on_cpu)
        if distributed.rank() > 0:
            patches.apply(lent, self.as_built, self.task.steps_done.device)
        return before

    def after_validation(self, before: Snapshot, is_complete: bool) -> None:
        """What it has changed on rank 0, as in `score`, holds for all ranks."""
        if is_complete:
            self.spread_changes_of_rank_zero(before)
        else:  # it will run again
            before.restore()

    def spread_changes_of_rank_zero(self, since: Snapshot) -> None:
        """They take the place of the other ranks' own changes."""
        if not distributed.connected():
            return
        patch = distributed.on_rank_zero(
            "sending state", lambda: patches.encode(since, since.changes(), self.caches).on_cpu()
        )
        if distributed.rank() > 0:
            since.restore()
            patches.apply(patch, since, self.task.steps_done.device)


def restore(
    task: Task, saved: Mapping[str, Any], callbacks: Mapping[str, Any] | None = None, rank: int = 0
) -> None:
    """Into a newly built task that has got the checkpoint's weights."""
    if "attributes" in saved:
        objects = Snapshot.of(task, callbacks, remember=lambda _: "")
        patches.apply(_stored(saved, rank), objects, task.steps_done.device)


def _stored(saved: Mapping[str, Any], rank: int) -> Patch:
    stored = saved.get("attributes")
    return Patch(stored["ranks"][rank], stored["contents"]) if stored else Patch()


def _count_own_hooks(task: Task) -> int:
    functions = (getattr(hook, "func", hook) for hook in torch_private.hooks(task))
    return sum(is_own(getattr(function, "__module__", None) or "") for function in functions)
