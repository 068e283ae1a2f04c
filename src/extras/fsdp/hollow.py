"""For FSDP, only rank 0 builds the weights. The others build a hollow task: shapes, and no values.

Rank 0 builds just as it would under DDP, so the run starts from the same weights.
"""

import io
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from ...engine.task import Task
from ...runner.sections import BUILDING
from ...utils import activity, distributed, torch_private
from ...utils.errors import Refused, first_line
from ...utils.logging.console import muted, warn
from ...utils.objects.snapshot import fingerprint

Attributes = dict[tuple[str, str], Any]  # by the module's path and the attribute's name


@contextmanager
def without_values() -> Iterator[None]:
    """Inside, each new weight goes to the meta device. Buffers and all else are built as usual."""
    stand_ins = WeakIdKeyDictionary()  # so that tied weights stay tied

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        if type(weight) is not nn.Parameter or weight.is_meta:
            return None
        if weight not in stand_ins:
            stand_ins[weight] = nn.Parameter(weight.detach().to("meta"), weight.requires_grad)
            vars(stand_ins[weight]).update(vars(weight))
        return stand_ins[weight]

    hook = register_module_parameter_registration_hook(to_meta)
    with hook, muted(), warnings.catch_warnings(action="ignore"):
        yield


def is_hollow(task: Task) -> bool:
    return any(weight.is_meta for weight in task.parameters())


def on_other_ranks(build_whole: Callable[[], Task], build_blank: Callable[[], Task]) -> Task:
    """Every rank calls this. If the task cannot be hollow, every rank gets a whole one."""
    task, obstacle = None, None
    try:
        with without_values():
            task = build_blank()
    except Exception as error:  # a true mistake comes up again in the whole build
        obstacle = first_line(error)

    def build_and_compare() -> bytes | None:
        nonlocal task
        hollow, task = task, build_whole()
        if is_hollow(task):
            raise Refused("The model has weights on the meta device. Build it anew at each call.")
        if hollow is None or _structure(hollow) != _structure(task):
            return None
        return _pickled(_what_differs(task, hollow), task)

    with activity.watched("waiting for rank 0 to build the model"):
        obstacle = next(filter(None, distributed.all_gather_object(obstacle)), None)
        sent = distributed.on_rank_zero(BUILDING, build_and_compare)
    if obstacle or sent is None:
        warn(
            "Every rank builds the whole model on the host, because it cannot be built without "
            f"values: {obstacle or 'it then has other weights.'}"
        )
        task = task if distributed.rank() == 0 else build_whole()
    elif task is not None and distributed.rank() > 0:
        for (path, name), value in _Unpickler(sent, task).load().items():
            setattr(task.get_submodule(path), name, value)
    assert task is not None
    return task


def _structure(task: Task) -> list[Any]:
    weights = [
        (name, None if is_lazy(weight) else weight.shape, weight.dtype, weight.requires_grad)
        for name, weight in task.named_parameters()
    ]
    modules = [(name, type(module).__name__) for name, module in task.named_modules()]
    return [weights, modules, [name for name, _ in task.named_buffers()]]


def _what_differs(whole: Task, hollow: Task) -> Attributes:
    """A hollow build draws fewer random numbers, and computes nothing from its weights."""
    values, theirs = _attributes(whole), _marks(hollow)
    return {key: values[key] for key, mark in _marks(whole).items() if theirs.get(key) != mark}


def _attributes(task: Task) -> Attributes:
    return {
        (path, name): value
        for path, module in task.named_modules()
        for name, value in (
            torch_private.own_values(module) | {"training": module.training}
        ).items()
    }


def _marks(task: Task) -> dict[tuple[str, str], bytes]:
    marks, names = {}, _names(task)
    for key, value in _attributes(task).items():
        with suppress(Exception):  # what cannot be sent stays as each rank has built it
            marks[key] = _Pickler(names, to_compare=True).dumps(value)
    return marks


def _parts(task: Task) -> dict[str, Any]:
    return dict(task.named_modules()) | dict(task.named_parameters())


def _names(task: Task) -> dict[int, str]:
    return {id(part): name for name, part in _parts(task).items()}


def _pickled(attributes: Attributes, task: Task) -> bytes:
    return _Pickler(_names(task), to_compare=False).dumps(attributes)


class _Pickler(pickle.Pickler):
    """The task's own modules and weights stand as their names."""

    def __init__(self, names: dict[int, str], to_compare: bool) -> None:
        self.file, self.names, self.to_compare = io.BytesIO(), names, to_compare
        super().__init__(self.file)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self.file.getvalue()

    def persistent_id(self, item: Any) -> str | None:
        if isinstance(item, RemovableHandle):
            raise pickle.PicklingError("A copy of it could not remove its hook.")
        if id(item) not in self.names and self.to_compare and isinstance(item, Tensor):
            return fingerprint(item)  # its pickle would hold its address
        return self.names.get(id(item))


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, task: Task) -> None:
        super().__init__(io.BytesIO(pickled))
        self.parts = _parts(task)

    def persistent_load(self, name: str) -> Any:
        return self.parts[name]
