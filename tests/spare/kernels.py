"""Each operator runs the CPU's kernel, after the checks that a GPU would make."""

import warnings
from functools import partial, reduce

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.spare import queue
from tests.spare.memory import NAME, ON_THE_CPU, on_device, on_host, point_at

COPIES = {"aten::copy_", "aten::_to_copy"}
TAKE_INDICES_FROM_THE_CPU = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}
# torch composes these of others, except where a device has its own.
COMPOSED = ["copy_", "_to_copy", "convolution", "convolution_backward", "native_group_norm"]
DEPEND_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
IN_LOW_PRECISION = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "convolution"}
IN_LOW_PRECISION |= {"conv1d", "conv2d", "conv_transpose2d", "scaled_dot_product_attention"}
ONLY_MOVE_POINTERS = {"aten::set_", "aten::is_set_to"}

libraries = []  # their kernels last as long as they do


def register(has_float64):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for namespace in ("aten", "c10d"):
        libraries.append(library := torch.library.Library(namespace, "IMPL"))
        for name in torch._C._dispatch_get_all_op_names():
            space, _, own = name.partition("::")
            if space != namespace or has_kernel(name, "CompositeImplicitAutograd"):
                continue
            if has_kernel(name, "CPU") or own in COMPOSED:
                library.impl(own, Kernel(name, has_float64), "PrivateUse1", allow_override=True)
    aten = libraries[0]
    aten.impl("record_stream", lambda *_: None, "PrivateUse1")
    # Or `to` would make new parameters, and so untie tied ones.
    aten.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")

    # DDP asks for pinned memory, to find the unused parameters.
    empty = torch.library.get_kernel("aten::empty_strided", "CPU")

    def never_pinned(*args, **kwargs):
        return empty.call_boxed(ON_THE_CPU, *args, **kwargs | {"pin_memory": False})

    with warnings.catch_warnings(action="ignore"):
        aten.impl("empty_strided", never_pinned, "CPU", allow_override=True)
        aten.impl("is_pinned", lambda *_, **__: True, "CPU", allow_override=True)

    libraries.append(everything := torch.library.Library("_", "IMPL"))
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "AutocastCUDA"):
            aten.impl(own := name[6:], partial(autocast, own), "AutocastPrivateUse1")


class Kernel:
    def __init__(self, name, has_float64):
        self.name, _, overload = name.partition(".")
        self.path, self.has_float64 = [*self.name.split("::"), overload or "default"], has_float64

    def __call__(self, *args, **kwargs):
        operator = reduce(getattr, self.path, torch.ops)
        if operator.is_view or self.name in ONLY_MOVE_POINTERS:
            return operator.redispatch(ON_THE_CPU, *args, **kwargs)
        if not torch._C._should_allow_numbers_as_tensors(self.path[1]):
            args = tuple(map(as_declared, args, operator._schema.arguments))
        self.refuse_mixing(args, kwargs)
        hosts = {}  # by id: a CPU tensor, and the device's that it stands for

        def for_the_cpu(value):
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if not (isinstance(value, Tensor) and value.device.type == NAME):
                return value
            host = on_host(value)
            hosts[id(host)] = host, value
            return host

        leaves = str(kwargs.get("device")) == "cpu"
        if leaves or self.waits(operator, args, kwargs):
            queue.wait_for_the_device()
        own_args, own_kwargs = tree_map(for_the_cpu, (args, kwargs))
        result = queue.launch(partial(compute, operator), own_args, own_kwargs)
        for host, tensor in hosts.values():
            if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):  # as by `out=`
                point_at(tensor, host)
        if leaves or self.name == "aten::copy_":
            return result if leaves else args[0]
        return tree_map_only(Tensor, partial(self.for_the_device, hosts), result)

    def waits(self, operator, args, kwargs):
        """Whether the host would wait for a GPU."""
        if self.name in COPIES:
            is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
            return not is_queued and any(each.is_cpu for each in args[:2])
        if self.name == "aten::index":  # only a mask makes the size depend on values
            return any(each is not None and each.dtype == torch.bool for each in args[1])
        return not DEPEND_ON_VALUES.isdisjoint(operator.tags)

    def for_the_device(self, hosts, result):
        if id(result) in hosts:
            return hosts[id(result)][1]
        if result.dtype == torch.float64 and not self.has_float64:
            raise TypeError(f"{NAME} has no float64.")
        return on_device(result)

    def refuse_mixing(self, args, kwargs):
        """Single numbers may come from the CPU, unless they are written to."""
        if self.name in COPIES:
            return
        if self.name in TAKE_INDICES_FROM_THE_CPU:
            args = args[0], *args[2:]
        written = args[0] if self.name.endswith("_") else kwargs.get("out")
        for each in tree_leaves((args, kwargs)):
            is_tensor = isinstance(each, Tensor) and each.is_cpu
            is_joined = self.name in ("aten::cat", "aten::stack")
            if is_tensor and (each.ndim or each is written or is_joined):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self.name} found "
                    f"{NAME}:0 and cpu."
                )
            if isinstance(each, torch.Generator):
                raise RuntimeError(f"Expected a '{NAME}' device type for generator, not 'cpu'.")


def as_declared(value, declared):
    """The 2 of `x & 2` was a tensor in C++, and has arrived as a number."""
    is_number = isinstance(value, bool | int | float)
    return torch.tensor(value) if is_number and str(declared.type) == "Tensor" else value


def compute(operator, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator(*args, **kwargs)
    of_the_cpu = torch.get_rng_state()
    torch.set_rng_state(queue.generator.get_state())
    try:
        return operator(*args, **kwargs)
    finally:
        queue.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_the_cpu)


def autocast(name, *args, **kwargs):
    is_coarse = name.partition(".")[0] in IN_LOW_PRECISION
    dtype = torch.get_autocast_dtype(NAME) if is_coarse else torch.float32

    def cast(tensor):
        can_be = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if can_be and tensor.device.type == NAME else tensor

    own, _, overload = name.partition(".")
    with torch.autocast(NAME, enabled=False):
        args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        return getattr(getattr(torch.ops.aten, own), overload or "default")(*args, **kwargs)
