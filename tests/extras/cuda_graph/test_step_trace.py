"""Guards the CUDA graph on a CPU: each step must be the same operators on the same memory."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

from instep import Mean, Task, fit, load_config
from instep.engine import optimizers
from instep.extras.cuda_graph import step as cuda_graph
from tests import ROOT
from tests.extras.cuda_graph.tracing import Trace
from tests.helpers import CONF, can_use, experiments

pytestmark = pytest.mark.slow

WARMUP, STEPS = 2, 6  # a graph's third step is watched, and must be like all later ones
BASE = [
    *(f"trainer.max_steps={STEPS}", "trainer.val_every=4", "trainer.log_every=5"),
    *("trainer.device=cpu", "trainer.eval_samples=8", "data.batch_size=8", "logger=none"),
    "schedule.warmup_steps=5",  # so every traced step has another learning rate
]
WORK = {
    "dropout and augmentation": ["data.augment=true", "task.label_smoothing=0.1"],
    "bf16, EMA and clipping": ["trainer.precision=bf16", "task.ema=0.9", "trainer.clip_norm=0.5"],
    "fp16 and clipping": ["model=mlp", "trainer.precision=fp16", "trainer.clip_norm=0.5"],
    "fp16 and SGD": ["model=mlp", "trainer.precision=fp16", "optimizer=sgd"],
    "skipping bad steps": ["trainer.skip_nonfinite=1", "task.ema=0.9", "trainer.clip_norm=0.5"],
    "skipping in fp16": ["model=mlp", "trainer.skip_nonfinite=1", "trainer.precision=fp16"],
    "a torch scheduler": [
        *("model=mlp", "schedule=torch", "schedule._target_=torch.optim.lr_scheduler.StepLR"),
        "+schedule.step_size=1",
    ],
    "two fused optimizers": ["task._target_=tests.extras.cuda_graph.test_cuda_graph.TwoOptimizers"],
    "accumulation": ["model=mlp", "trainer.accumulate=3"],
    "a plateau": ["model=mlp", "schedule=plateau"],
    "a callback": ["model=mlp", "callbacks=histograms", "callbacks.histograms.every=2"],
    "ResNet": ["model=resnet18", "task.backbone_lr_scale=0.1"],
    "a frozen backbone": ["task.backbone_lr_scale=0"],
    "deep CNN": ["model=deep_cnn", "model.widths=[4,8]"],
}
EXAMPLES = {
    "gan": [],
    "retrieval": [],
    "shakespeare": [f"data.root={ROOT / 'LICENSE'}", "model.dropout=0.1", "task.sample_length=2"],
}
WORK |= experiments(EXAMPLES)
if "gan" in WORK:
    WORK["skipping with two phases"] = [*WORK["gan"], "trainer.skip_nonfinite=1"]
WORK = {name: overrides for name, overrides in WORK.items() if can_use(overrides)}


@pytest.fixture
def traced(monkeypatch):
    """Trains, and returns the trace of each step that a graph would watch or replay."""
    monkeypatch.setattr(optimizers, "can_have_graph", lambda device: True)
    traces, inputs = [], []

    def record(self, batches):
        assert all(optimizers.is_capturable(each) for each in self.learner.optimizers)
        if not inputs:
            inputs.extend(tree_map(torch.clone, batches))
        tree_map(torch.Tensor.copy_, inputs, batches)  # as for a graph, always the same memory
        trace, before = Trace(), cuda_graph.watch(self.task, self.optimizers, self.device)
        logged = trace.run(super(cuda_graph.GraphedStep, self).run, inputs)
        trace.changed = cuda_graph.changes_in_python(before)
        numbers = [n for metrics in logged for m in metrics.values() for n in vars(m).values()]
        trace.calls.append(str(list(map(trace.named, numbers))))
        traces.append(trace)
        return logged

    def traced(*overrides):
        monkeypatch.setattr(cuda_graph.GraphedStep, "run", record)
        fit(load_config([*BASE, *overrides, "trainer.cuda_graph=auto"], CONF))
        assert len(traces) == STEPS
        return traces[WARMUP:]

    return traced


@pytest.mark.parametrize("work", WORK)
def test_a_shipped_step_reads_nothing_back_and_is_the_same_each_time(traced, work):
    first, *later = traces = traced(*WORK[work])
    assert any("backward" in call for call in first.calls)
    assert any(call.startswith("aten._fused_") for call in first.calls), "the optimizer's step"
    for trace in traces:
        assert trace.waits == [] and trace.changed == []
    for trace in later:
        assert trace.calls == first.calls


# ---- Controls: the trace notices each thing that would break a graph

COUNTER, OUTSIDE = itertools.count(1), {"weight": torch.ones(())}


def replace_a_tensor(losses):
    OUTSIDE["weight"] = OUTSIDE["weight"] * 0.9
    return losses * OUTSIDE["weight"]


READS = {
    "item": lambda losses: losses / losses.max().item(),
    "if": lambda losses: losses if losses.min() >= 0 else -losses,
    "tolist": lambda losses: losses * len(losses.tolist()),
    "numpy": lambda losses: losses * len(losses.detach().numpy()),
    "mask": lambda losses: losses[losses >= 0],
    "unique": lambda losses: losses * len(losses.detach().unique()),
    "new_tensor": lambda losses: losses * torch.tensor(2.0),
}
VARIES = {
    "counter": lambda losses: losses / next(COUNTER),
    "dice": lambda losses: losses * random.random(),
    "branch": lambda losses: losses.abs() if next(COUNTER) % 2 else losses,
    "replacement": replace_a_tensor,
}


class Unreplayable(Task):
    def __init__(self, model, habit):
        super().__init__(model)
        self.habit = habit

    def loss(self, batch):
        losses = F.cross_entropy(self.model(batch[0]), batch[1], reduction="none")
        return Mean.of((READS | VARIES)[self.habit](losses) if self.training else losses)


def with_habit(habit):
    task = f"task._target_={__name__}.Unreplayable"
    return ["model=mlp", "task=scripted", task, f"+task.habit={habit}"]


@pytest.mark.thorough
@pytest.mark.parametrize("habit", READS)
def test_the_trace_sees_a_wait_for_the_device(traced, habit):
    assert all(trace.waits for trace in traced(*with_habit(habit)))


@pytest.mark.parametrize("habit", VARIES)
def test_the_trace_sees_a_step_that_differs(traced, habit):
    first, second, *_ = traced(*with_habit(habit))
    assert first.calls != second.calls and not first.waits


def test_the_trace_sees_a_learning_rate_that_is_a_python_number(traced, monkeypatch):
    monkeypatch.setattr(optimizers, "can_have_graph", lambda device: False)
    first, second, *_ = traced("model=mlp")
    (differing,) = [
        one for one, other in zip(first.calls, second.calls, strict=True) if one != other
    ]
    assert differing.startswith("aten._fused_adamw")
