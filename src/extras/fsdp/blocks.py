"""Finds a model's blocks: the parts that FSDP gathers one at a time."""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ...utils.errors import Refused
from ...utils.objects.walking import is_block

_CONTAINERS = (nn.ModuleList, nn.Sequential)
LARGE_LAYER = 2**20  # parameters. From here on, a single layer in a list is worth sharding alone


def to_shard(task: nn.Module) -> dict[str, nn.Module]:
    """By name, with inner blocks before outer ones. A model may list its own in `fsdp_blocks()`."""
    paths = defaultdict(list)  # a module or a weight can have several
    for path, part in (
        *task.named_modules(remove_duplicate=False),
        *task.named_parameters(remove_duplicate=False),
    ):
        paths[part].append(path)

    def obstacle(block: nn.Module) -> str | None:
        if not isinstance(block, nn.Module) or block not in paths or block is task:
            return "it is no module of the model"
        if not _can_be_called(block):
            return "it has no forward()"
        inside = tuple(f"{path}." for path in paths[block])
        shared = (p for w in block.parameters() for p in paths[w] if not p.startswith(inside))
        return next((f"it shares a weight with {path}" for path in shared), None)

    found = set()
    for block, is_listed in _candidates(task):
        if not (problem := obstacle(block)):
            found.add(block)
        elif is_listed:
            name = paths[block][0] if block in task.modules() else type(block).__name__
            raise Refused(f"fsdp_blocks() lists {name}, but {problem}. Leave it out.")
    by_name = {name: module for name, module in task.named_modules() if module in found}
    return dict(sorted(by_name.items(), key=lambda item: -item[0].count(".")))


def _candidates(module: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    if listing := getattr(module, "fsdp_blocks", None):
        yield from ((block, True) for block in listing())
        return
    for child in module.children():
        size = sum(weight.numel() for weight in child.parameters(recurse=False))
        is_large = isinstance(module, _CONTAINERS) and size >= LARGE_LAYER
        is_large &= not isinstance(child, LazyModuleMixin)  # which changes its class later
        finds_its_own = hasattr(child, "fsdp_blocks") or not _can_be_called(child)
        if (is_large or is_block(module, child)) and not finds_its_own:
            yield child, False
        else:
            yield from _candidates(child)


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
