"""Replays the whole step as one CUDA graph.

A graph is a recording of the step's GPU kernels. Replaying it skips all of the step's Python, which
is most of the time that a small model takes. But whatever that Python would have done is skipped
too. So the first steps of a launch run eagerly, and the last of them is watched: if the task does
anything that a replay would leave out, there is no graph. They are real steps, so nothing has to be
undone.

No check can see a global, a closure or an attribute that changes only later. So the graph is off,
unless the user asks for it.
"""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...engine import metric_objects
from ...engine.data import Batch, Plan, copy_of
from ...engine.learner import Learner
from ...engine.optimizers import can_have_graph, is_capturable, may_draw, parts
from ...engine.phases import TrainedPhase
from ...engine.step import TrainStep
from ...runner.config import Config
from ...utils import devices, distributed, seeding
from ...utils.errors import RunFailed, first_line
from ...utils.logging import wandb_calls
from ...utils.logging.console import say
from ...utils.metrics import Mean, Metrics, Sum
from ...utils.objects import contents, walking
from ...utils.objects.snapshot import Snapshot
from ...utils.torch_private import tree_flatten, tree_unflatten

Logged = list[Metrics]


def obstacle_in_config(config: Config, plan: Plan) -> str | None:
    trainer = config["trainer"]
    is_sharded = trainer.get("strategy") == "fsdp" and trainer["shard_ranks"] != 1
    obstacles = {
        f"it runs on the {devices.name(plan.device)}": not can_have_graph(plan.device),
        "trainer.accumulate=auto may repeat a step": trainer["accumulate"] == "auto",
        "FSDP frees the weights after each block": is_sharded and plan.world_size > 1,
        "each slice needs its own seed": trainer.get("slices"),
        "recomputing needs the generator's state": trainer.get("recompute"),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


class GraphedStep(TrainStep):
    """`TrainStep.run` is recorded, so it must use no Python number that changes between steps."""

    config: Config

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        self.optimizers = [part for optimizer in learner.optimizers for part in parts(optimizer)]
        self.gpu = devices.module(self.device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.shows_own_gradients = False  # `.grad` is the memory that the graph writes
        self.warmup_left = 0
        self.recorded_phases: list[TrainedPhase] | None = None
        self.is_wanted = self._is_wanted()

    def _is_wanted(self) -> bool:
        wish, plan = self.config["trainer"]["cuda_graph"], self.learner.plan
        if reason := obstacle_in_config(self.config, plan):
            if wish is True:
                say(f"The step runs eagerly, not as a CUDA graph, because {reason}.")
            return False
        return wish is True or plan.world_size == 1  # it has never been tested on several GPUs

    def __call__(self, batches: list[Batch], steps_done: int) -> None:
        # Callbacks and validations come only after `synchronize`.
        was_lent = self.graph is not None and self.learner.synchronized_at == steps_done
        if was_lent and (changed := changes_in_python(self.as_recorded)):
            self.give_up(f"a validation or a callback changed {changed[0]} in Python")
        self.shows_own_gradients &= not was_lent
        super().__call__(batches, steps_done)

    def run(self, batches: list[Batch]) -> Logged:
        if not self.is_wanted:
            return super().run(batches)
        if self.recorded_phases is not self.learner.active_phases:  # as after a thaw
            self._start()
        if any(phase.rate.scheduled_keys() - {"lr"} for phase in self.learner.phases):
            self.give_up("the scheduler changes more than the learning rate")
        self.strategy.seeds_inside_step = self.has_given_up  # a graph cannot be seeded there

        if self.warmup_left > 0:
            logged = super().run(batches) if self.warmup_left > 1 else self._try_out(batches)
            self.warmup_left -= 1
            return logged
        leaves, layout = tree_flatten(batches)
        if self.graph is None or _form(leaves, layout) != self.form:
            self.shows_own_gradients = False
            return super().run(batches)
        # A graph always reads the same memory, so the batch is copied there.
        for static, leaf in zip(self.inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                static.copy_(leaf)
        self.graph.replay()
        if not self.shows_own_gradients:  # a callback may look at them
            _set_gradients(self.gradients)
            self.shows_own_gradients = True
        return [{name: _copy(each) for name, each in metrics.items()} for metrics in self.outputs]

    def _start(self) -> None:
        self.graph, self.recorded_phases = None, self.learner.active_phases
        # DDP reads timers back from the GPU during its first ten passes.
        self.warmup_left = 11 if distributed.connected() else 3
        if any(phase.has_own_method for phase in self.learner.phases):
            self.give_up("a graph cannot repeat a pass with the same random numbers")
        if distributed.connected() and any(map(may_draw, self.optimizers)):
            self.give_up("a graph cannot give an optimizer the same noise on all ranks")

    @property
    def has_given_up(self) -> bool:
        return self.graph is None and not self.warmup_left

    def give_up(self, reason: str) -> None:
        if not self.has_given_up:
            self.graph, self.warmup_left = None, 0
            say(f"The step runs eagerly from now on, because {reason}.")

    def _try_out(self, batches: list[Batch]) -> Logged:
        """One more eager step, watched; then the capture, if every rank can do it."""
        before, attributes = _host_state(), watch(self.task, self.optimizers, self.device)
        as_given = copy_of(batches)  # the task may change its batch
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.gpu.set_sync_debug_mode("warn")
            try:
                logged = super().run(batches)
            finally:
                self.gpu.set_sync_debug_mode("default")
        found = []
        if not all(map(is_capturable, self.optimizers)):
            found.append("its optimizer is neither fused nor capturable")
        is_in_pieces = distributed.connected() or len(batches) > 1
        if is_in_pieces and any(phase.batch_loss.has_had_terms for phase in self.learner.phases):
            found.append("the terms of its loss are counted on the CPU")
        if wandb_calls.calls.watching:
            found.append("wandb.watch has added hooks")
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                line = f"{Path(warning.filename).name}:{warning.lineno}"
                found.append(f"it waits for the GPU at {line}")
        found += [what for what, state in _host_state().items() if state != before[what]]
        found += [f"it changes {name} in Python" for name in changes_in_python(attributes)]
        for leaf in tree_flatten(as_given)[0]:
            if isinstance(leaf, Tensor) and leaf.is_cpu:
                found.append("its batch holds a tensor on the CPU")
            elif not isinstance(leaf, Tensor) and _plain(leaf) is not leaf:
                found.append(f"its batch holds a {type(leaf).__name__}")

        obstacles = [each for rank in distributed.all_gather_object(found) for each in rank]
        of_this_step = {weight: weight.grad for weight in self.task.parameters()}
        obstacle = obstacles[0] if obstacles else self._capture(as_given)
        _set_gradients(of_this_step)  # those of the recording hold no values yet
        if obstacle:
            say(f"The step runs eagerly, not as a CUDA graph, because {obstacle}.")
        else:
            say("The step now replays as one CUDA graph.")
        return logged

    def _capture(self, batches: list[Batch]) -> str:
        """Records the step without running it. Returns what went wrong, if anything."""
        leaves, layout = tree_flatten(batches)
        self.form = _form(leaves, layout)
        self.inputs = leaves
        graph, stream = self.gpu.CUDAGraph(), self.gpu.current_stream()
        try:
            # Other threads, such as the loader's, may use CUDA meanwhile.
            with self.gpu.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self.outputs = super().run(tree_unflatten(self.inputs, layout))
        except RuntimeError as error:
            cause = first_line(error.__context__ or error)
            if distributed.connected():  # DDP was left in the middle of a pass
                raise RunFailed(
                    f"Set trainer.cuda_graph=false: the capture failed ({cause})."
                ) from error
            with self.gpu.graph(self.gpu.CUDAGraph(), stream=stream):
                torch.zeros(1, device=stream.device)  # takes the generator out of capture mode
            return f"the capture failed ({cause})"
        self.graph, self.shows_own_gradients = graph, False
        self.gradients = {weight: weight.grad for weight in self.task.parameters()}
        # A step that changed a metric object would not be a graph, so this one uses none.
        self.as_recorded = watch(self.task, self.optimizers, self.device, metric_objects.is_metric)
        return ""


def _set_gradients(gradients: dict[nn.Parameter, Tensor | None]) -> None:
    for weight, gradient in gradients.items():
        weight.grad = gradient


def _host_state() -> dict[str, Any]:
    """What a replay would not advance, each under the sentence that says so."""
    return {
        "it draws random numbers on the CPU": seeding.host_state(),
        "gather() exchanges sizes on the CPU": distributed.groups.gathers,
    }


def watch(
    task: nn.Module,
    optimizers: Sequence[Optimizer],
    device: torch.device,
    without: Callable[[Any], bool] = lambda _: False,
) -> Snapshot:
    """All that the task and its optimizers keep in Python, with their hooks and modes."""

    def remember(value: Any) -> str:
        if isinstance(value, Tensor) and value.device == device:
            # A graph follows changes in place, but not `x.data = y`.
            return f"{value.data_ptr()} {value.requires_grad}"
        return contents.digest(value)

    roots = dict(task.named_modules(prefix="task")) | {"optimizers": list(optimizers)}
    return Snapshot(roots, remember, lambda value: None if without(value) else walking.parts(value))


def changes_in_python(since: Snapshot) -> list[str]:
    changed = [p for p, old in since.contents.items() if since.has_changed(since.objects[p], old)]
    return [change.name for change in since.replaced()] + changed


def _form(leaves: list[Any], layout: Any) -> tuple:
    """What must be equal for a batch to fit the graph."""
    return layout, [
        (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else _plain(leaf) for leaf in leaves
    ]


def _plain(leaf: Any) -> Any:
    return leaf if leaf is None or isinstance(leaf, int | float | str) else object()


def _copy(metric: Mean | Sum) -> Mean | Sum:
    """The next replay overwrites the graph's own outputs."""
    numbers = (each.clone() if isinstance(each, Tensor) else each for each in vars(metric).values())
    return type(metric)(*numbers)
