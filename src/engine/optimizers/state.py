"""Saves all that an optimizer has learnt, wherever it keeps it.

torch's own optimizers keep it in `optimizer.state`. Others also use their parameter groups, their
attributes, or an inner optimizer. There, whatever has changed since construction is saved. The rest
are hyperparameters: they come from the config, so a resume can change them.
"""

import copy
import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...utils import dtensors
from ...utils.objects.contents import are_alike
from ...utils.objects.snapshot import fingerprint
from ...utils.torch_private import tree_leaves

NOT_STATE = ("params", "param_names", "param_groups", "defaults", "found_inf")
# In a checkpoint, a weight or its `id` stands as one of these, with the weight's number.
WEIGHT, WEIGHT_ID = "<weight>", "<id of weight>"

Holder = dict[str, Any]  # a parameter group, or an object's attributes


class OptimizerState:
    def __init__(self, optimizer: Optimizer, task: nn.Module) -> None:
        self.optimizer = optimizer
        self.weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        names = {weight: name for name, weight in task.named_parameters()}
        self.names = [names.get(weight, "") for weight in self.weights]
        self.marks = {id(weight): number for number, weight in enumerate(self.weights)}

        self.walked: set[int] = set()  # the objects that are, or lead to, holders
        self.arguments: set[str] = set()  # of their constructors: what the config can set
        self.holders = dict(self._find_holders(optimizer, type(optimizer).__name__))
        self.initial = {
            path: {key: self._fingerprint(value) for key, value in self._values(holder).items()}
            for path, holder in self.holders.items()
        }
        self.settings = {
            f"{path}.{key}": _setting(value)
            for path, holder in self.holders.items()
            for key, value in self._values(holder).items()
            if key in self.arguments and _setting(value)
        }

    @property
    def state(self) -> dict[Any, Any]:
        return getattr(self.optimizer, "state", {})

    def _find_holders(self, owner: Any, path: str) -> Iterator[tuple[str, Holder]]:
        self.walked.add(id(owner))
        self.arguments.update(inspect.signature(type(owner).__init__).parameters)
        yield path, vars(owner)
        for number, group in enumerate(getattr(owner, "param_groups", ())):
            if id(group) not in self.walked:
                self.walked.add(id(group))
                yield f"{path}.param_groups[{number}]", group
        for name, value in vars(owner).items():
            for number, item in enumerate(value if type(value) in (list, tuple) else [value]):
                if _is_helper(item, owner):
                    if id(item) not in self.walked:
                        yield from self._find_holders(item, f"{path}.{name}[{number}]")
                    self.walked.add(id(value))

    def _fingerprint(self, value: Any) -> str:
        return fingerprint(value, left_alone=self.marks)

    def _values(self, holder: Holder) -> dict[str, Any]:
        return {
            key: value
            for key, value in holder.items()
            if not (key in NOT_STATE or key.endswith("_hooks") or callable(value))
            if id(value) not in self.walked and value is not self.state
        }

    def state_dict(self, scheduled: Collection[str] = ()) -> dict[str, Any]:
        """`scheduled` are the keys of the groups that follow from the schedule."""
        running: dict[str, dict[str, Any]] = {}
        for path, holder in self.holders.items():
            for key, value in self._values(holder).items():
                if "params" in holder and key in scheduled:
                    continue
                encoded = self._encode(value)
                has_tensor = any(isinstance(leaf, Tensor) for leaf in tree_leaves(encoded))
                if has_tensor or self._fingerprint(value) != self.initial[path].get(key):
                    running.setdefault(path, {})[key] = encoded
        state = self.state
        return {
            # As in torch's `state_dict`: by the weight's number.
            "optimizer": {self.marks.get(id(k), k): self._encode(v) for k, v in state.items()},
            "running": running,
            "settings": self.settings,
            "weights": self.names,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if "running" not in saved:  # the first release stored only torch's own "state"
            groups = self.optimizer.state_dict()["param_groups"]
            own_groups = self.optimizer.param_groups
            state = {
                number: self._place(dict(values), self.weights[number])
                for number, values in saved["optimizer"].items()
            }
            self.optimizer.load_state_dict({"state": state, "param_groups": groups})
            self.optimizer.param_groups = own_groups
            return
        # By name, in case the task has got another parameter group since.
        weights: list[Any] = self.weights
        if saved["weights"] != self.names:
            by_name = dict(zip(self.names, self.weights, strict=True))
            weights = [by_name.get(name) for name in saved["weights"]]
        state = {weights[k] if type(k) is int else k: v for k, v in saved["optimizer"].items()}
        for key, values in state.items():  # one weight at a time, to spare memory
            _put(self.state, self._place(self._decode({key: values}, weights)))

        for path, values in saved["running"].items():
            for key, value in values.items():
                setting = f"{path}.{key}"
                has_new_setting = saved["settings"].get(setting) != self.settings.get(setting)
                if path in self.holders and not has_new_setting:
                    _put(self.holders[path], self._place(self._decode({key: value}, weights)))
        self._place_step_counts()

    def _encode(self, value: Any) -> Any:
        if id(value) in self.marks:
            return WEIGHT, self.marks[id(value)]
        if type(value) is int and value in self.marks:
            return WEIGHT_ID, self.marks[value]
        return _inside(value, self._encode)

    def _decode(self, value: Any, weights: list[Any]) -> Any:
        match value:
            case (str(mark), int(number)) if mark in (WEIGHT, WEIGHT_ID):
                return weights[number] if mark == WEIGHT else id(weights[number])
        return _inside(value, lambda item: self._decode(item, weights))

    def _place(self, value: Any, owner: Any = None) -> Any:
        """Brings saved tensors to the device. Each is sharded as the weight that it belongs to."""
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = self._place(item, key if id(key) in self.marks else owner)
            return value
        if isinstance(value, Tensor) and id(value) not in self.marks:
            if owner is None:
                owner = next((w for w in self.weights if w.shape == value.shape), None)
            # A copy, or the checkpoint's file would stay mapped.
            return dtensors.laid_out_like(owner, value).to(self.weights[0].device, copy=True)
        return _inside(value, lambda item: self._place(item, owner))

    def _place_step_counts(self) -> None:
        """torch's optimizers count steps on the CPU, unless they are fused or capturable."""
        for holder in self.holders.values():
            for group in holder.get("param_groups", ()) if "state" in holder else ():
                if not (group.get("fused") or group.get("capturable")):
                    for state in (holder["state"].get(weight, {}) for weight in group["params"]):
                        if isinstance(state.get("step"), Tensor):
                            state["step"] = state["step"].cpu()

    def backup(self) -> Callable[[], None]:
        """Returns a function that takes the optimizer back to this moment."""
        holders = [self.state, *self.holders.values()]

        def learnt(holder: Any) -> dict[Any, Any]:
            values = dict(holder) if holder is holders[0] else self._values(holder)
            return {key: value for key, value in values.items() if not _is_rate_tensor(key, value)}

        copies = copy.deepcopy(list(map(learnt, holders)), {id(w): w for w in self.weights})

        def undo() -> None:
            for holder, values in zip(holders, copies, strict=True):
                for key in learnt(holder):
                    del holder[key]
                holder.update(values)

        return undo


def _is_rate_tensor(key: Any, value: Any) -> bool:
    return isinstance(key, str) and key == "lr" and isinstance(value, Tensor)


def _is_helper(item: Any, owner: Any) -> bool:
    """An inner optimizer, or another object of an optimizer's own library."""
    if isinstance(item, Optimizer):
        return True
    if (
        callable(item)
        or isinstance(item, Tensor | nn.Module | dict)
        or not hasattr(item, "__dict__")
    ):
        return False
    library = type(item).__module__.partition(".")[0]
    return hasattr(owner, "param_groups") and library not in sys.stdlib_module_names


def _setting(value: Any) -> str:
    """A hyperparameter as text, to see whether the config has changed it."""
    if isinstance(value, Tensor):
        return ""
    plain = all(isinstance(leaf, int | float | str) for leaf in tree_leaves(value))
    return repr(value) if plain else ""


def _inside(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a container, with `change` applied to its keys and items."""
    if isinstance(value, dict):
        changed = {change(key): change(item) for key, item in value.items()}
        default = getattr(value, "default_factory", None)
        return defaultdict(default, changed) if default in (int, float, list, dict) else changed
    if isinstance(value, deque):
        return deque(map(change, value), value.maxlen)
    if type(value) in (list, tuple):
        return type(value)(map(change, value))
    return value


def _put(holder: Any, values: dict[Any, Any]) -> None:
    """Writes into the dicts and tensors that are there, since others may share them."""
    for key, value in values.items():
        present = holder.get(key)
        if key is None or present is value:  # None: a weight that is no longer trained
            continue
        if isinstance(present, dict) and isinstance(value, dict):
            _put(present, value)
        elif (
            isinstance(present, Tensor) and isinstance(value, Tensor) and are_alike(present, value)
        ):
            present.detach().copy_(value)
        else:
            holder[key] = value
