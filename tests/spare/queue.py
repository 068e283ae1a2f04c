"""Kernels run at once, but the device knows when a GPU's host would wait, and records graphs."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

generator = torch.Generator()
now = SimpleNamespace(sync_debug_mode="default", graph=None)


def wait_for_the_device():
    if now.graph is not None:
        raise RuntimeError("operation not permitted when stream is capturing")
    message = "called a synchronizing operation"
    if now.sync_debug_mode == "error":
        raise RuntimeError(message)
    if now.sync_debug_mode == "warn":
        warnings.warn(message, stacklevel=3)


def launch(kernel, args, kwargs):
    return kernel(args, kwargs) if now.graph is None else now.graph.record(kernel, args, kwargs)


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


class Graph:
    """As CUDA's: a replay runs the same kernels on the same memory, and none of the Python."""

    def __init__(self):
        self.calls, self.before = [], {}  # by address: a storage, and its content until now

    def record(self, kernel, args, kwargs):
        for storage in (each.untyped_storage() for each in _tensors((args, kwargs))):
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        result = kernel(args, kwargs)
        for storage in (each.untyped_storage() for each in _tensors(result)):
            self.before.setdefault(storage.data_ptr(), (storage, storage.clone().fill_(255)))
        self.calls.append((kernel, args, kwargs, _tensors(result)))
        return result

    def replay(self):
        for kernel, args, kwargs, results in self.calls:
            returned = kernel(args, kwargs)
            if isinstance(returned, tuple) and isinstance(returned[-1], torch.ScriptObject):
                torch.distributed.Work.unbox(returned[-1]).wait()
            for old, new in zip(results, _tensors(returned), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def capturing(graph, **_):
    """A capture computes nothing. So what it has changed is put back, and what it made is NaN."""
    now.graph, random_state = graph, generator.get_state()
    try:
        yield
    finally:
        now.graph = None
        generator.set_state(random_state)
        for storage, content in graph.before.values():
            storage.copy_(content)
