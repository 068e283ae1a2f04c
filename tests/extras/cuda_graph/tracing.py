"""Records a step as a CUDA graph would: as operators, with the memory and the numbers they get."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
TO_THE_HOST = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu}  # no operator on a CPU


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []  # each operator, with its arguments
        self.waits = []  # what would make the host wait for a GPU
        self.made = {}  # the address of each result, and the number of the call that made it
        self.alive = []  # so that no address is used twice

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _waits(operator, args):
            self.waits.append(str(operator))
        self.calls.append(f"{operator}{tree_map(self.named, (args, kwargs))}")
        given = {_address(each) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        result = operator(*args, **kwargs)
        for each in tree_leaves(result):
            if isinstance(each, Tensor) and _address(each) not in given:
                self.made[_address(each)] = len(self.calls)
                self.alive.append(each.untyped_storage())
        return result

    def named(self, value):
        if isinstance(value, torch.ScriptObject):  # a handle of the profiler
            return None
        if not isinstance(value, Tensor):
            return value
        self.alive.append(value.untyped_storage())
        address = _address(value)
        origin = f"result {self.made[address]}" if address in self.made else hex(address)
        return f"{origin}+{value.storage_offset()} {value.dtype}{list(value.shape)}"

    def run(self, function, *arguments):
        with self, _HostReads(self.waits):
            return function(*arguments)


class _HostReads(TorchFunctionMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in TO_THE_HOST:
            self.waits.append(function.__name__)
        return function(*args, **(kwargs or {}))


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _waits(operator, args):
    if operator is aten.index.Tensor:  # only a mask makes the size depend on values
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator is aten.lift_fresh.default:  # torch.tensor(...) copies from the host, and waits
        return True
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )
