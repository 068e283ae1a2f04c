"""The device's tensors are plain ones. Their storage lies in the memory of one on the CPU."""

import weakref
from dataclasses import dataclass

import torch

NAME, TOTAL_BYTES = "spare", 2**34
ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset


@dataclass
class Usage:
    now: int = 0  # bytes
    peak: int = 0
    cap: int = TOTAL_BYTES

    def take(self, size):
        if self.now + size > self.cap:
            raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {size} bytes.")
        self.now += size
        self.peak = max(self.peak, self.now)

    def give_back(self, size):
        self.now -= size


usage = Usage()


def on_host(tensor):
    """A CPU tensor that shares the memory."""
    storage = getattr(tensor.untyped_storage(), "host", None) or torch.UntypedStorage()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    host = torch.empty(0, dtype=tensor.dtype).set_(storage, *layout)
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def on_device(host):
    """The opposite. It counts as new memory."""
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def point_at(tensor, host):
    storage, theirs = tensor.untyped_storage(), host.untyped_storage()
    if (storage.data_ptr(), storage.nbytes()) != (theirs.data_ptr(), theirs.nbytes()):
        usage.take(size := theirs.nbytes())
        device = torch.device(NAME, 0)
        storage = torch._C._construct_storage_from_data_pointer(theirs.data_ptr(), device, size)
        storage.host = theirs
        weakref.finalize(storage, usage.give_back, size).atexit = False
    layout = host.storage_offset(), host.shape, host.stride()
    return SET_STORAGE.redispatch(ON_THE_CPU, tensor, storage, *layout)


def teach_torch_its_storage():
    """Here torch would ask an allocator, which only C++ can give it."""
    storages, usual = torch.UntypedStorage, dict(vars(torch.storage._StorageBase))

    def clone(self):
        if self.device.type != NAME:
            return usual["clone"](self)
        return on_device(torch.empty(0, dtype=torch.uint8).set_(cpu(self))).untyped_storage()

    def cpu(self):
        return usual["clone"](self.host) if self.device.type == NAME else usual["cpu"](self)

    def refuse_to_unpickle(_, location):
        if location.startswith(NAME):
            raise RuntimeError("This tensor would land on the GPU of the process that pickled it.")

    def tag(storage):
        return f"{NAME}:0" if storage.device.type == NAME else None

    def resize_(self, size):  # FSDP frees its weights so. Here they simply stay
        return self if self.device.type == NAME else torch._C.StorageBase.resize_(self, size)

    storages.clone, storages.cpu, storages.resize_ = clone, cpu, resize_
    torch.serialization.register_package(0, tag, refuse_to_unpickle)
    torch.Tensor.pin_memory = lambda self, *_: self.clone()
