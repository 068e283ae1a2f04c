"""What training changes in Python is saved, and a resumed run has the same bits."""

import enum
import random
import signal
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from instep import Callback, Mean, Rows, evaluate, load_run
from instep.engine import attributes
from instep.utils import checkpoint_file
from instep.utils.objects import contents
from instep.utils.objects.snapshot import Snapshot
from tests import curve, kit
from tests.curve import Regress, assert_resumes_exactly, train
from tests.helpers import assert_same_run, checkpoint, read_notes, summary

Point = namedtuple("Point", "x y")


class Stage(enum.Enum):
    EASY, HARD = 1, 2


@dataclass(slots=True)
class Meter:
    total: float = 0.0
    recent: list = field(default_factory=list)


@dataclass(frozen=True)
class Frozen:
    level: int


def through_a_file(make, change):
    """A task that was changed, and a new one that has got those changes from a checkpoint."""
    changed, restored = (Regress(curve.mlp()) for _ in range(2))
    for task in (changed, restored):
        task.own = make()
    kept = attributes.Attributes(changed, {})
    change(changed)
    checkpoint_file.write(Path("file.pt"), kept.state_dict())
    torch.load("file.pt", weights_only=True)
    attributes.restore(restored, checkpoint_file.read(Path("file.pt")))
    return changed, restored


def becomes(make):
    return lambda: None, lambda task: setattr(task, "own", make())


NEW = [
    *(lambda: 2**70, lambda: b"", lambda: 1j, lambda: "é", lambda: Fraction(1, 3)),
    *(lambda: np.float64(0.1), lambda: np.int8(3), lambda: np.array(["a"]), lambda: Path("a/b")),
    *(lambda: Stage.HARD, lambda: Point(1, [2]), lambda: torch.Size([2]), lambda: torch.float16),
    *(lambda: {(1, 2): {3}}, lambda: frozenset("a"), lambda: deque([1], 3), lambda: Counter("aab")),
    *(lambda: defaultdict(list, a=[1]), lambda: Meter(1.5, [Frozen(2)]), lambda: nn.Dropout(0.3)),
    *(lambda: torch.eye(2).to_sparse(), lambda: torch.ones(2, requires_grad=True)),
    lambda: torch.distributions.Normal(1.0, 2.0),
]
IN_PLACE = [
    (list, lambda task: task.own.append(0.5)),
    (lambda: {"a": 1, "b": 2}, lambda task: task.own.pop("a")),
    (lambda: OrderedDict(a=1, b=2), lambda task: task.own.move_to_end("a")),
    (lambda: defaultdict(Meter), lambda task: task.own["a"]),
    (set, lambda task: task.own.add("a")),
    (Meter, lambda task: task.own.recent.append(Meter(2))),
    (lambda: (np.zeros(3), 1), lambda task: task.own[0].put(1, 5)),
    (lambda: torch.zeros(3), lambda task: task.own.data.add_(1)),
    (lambda: torch.zeros(2**19), lambda task: task.own[-7:].add_(1)),
    (lambda: nn.Dropout(0.5), lambda task: setattr(task.own, "p", 0.1)),
]


@pytest.mark.parametrize(("make", "change"), [*map(becomes, NEW), *IN_PLACE])
def test_a_value_comes_back_as_it_was(make, change):
    changed, restored = through_a_file(make, change)
    assert type(restored.own) is type(changed.own)
    assert repr(restored.own) == repr(changed.own) != repr(make())


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, random.Random.random),
        (np.random.RandomState, np.random.RandomState.rand),
        (np.random.default_rng, np.random.Generator.random),
        (torch.Generator, lambda generator: torch.rand((), generator=generator)),
    ],
)
def test_a_generator_goes_on_where_it_was(make, draw):
    changed, restored = through_a_file(make, lambda task: draw(task.own))
    assert draw(restored.own) == draw(changed.own)


def test_what_was_shared_stays_shared():
    def change(task):
        task.own["list"].append(1)
        task.new = [task.own["list"], task.model[2], task.own["function"]]
        task.again = {task.model[0].weight: task.new}
        task.new.append(task.new)

    _, task = through_a_file(lambda: {"list": [], "function": lambda: 1}, change)
    assert task.new[0] is task.own["list"] and task.new[0] == [1] and task.new[3] is task.new
    assert task.new[1] is task.model[2] and task.new[2] is task.own["function"]
    assert task.again[task.model[0].weight] is task.new


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_a_view_still_shares_its_memory(zeros):
    _, task = through_a_file(lambda: zeros((3, 2)), lambda t: setattr(t, "row", t.own[1]))
    task.row += 1
    assert task.own.sum(1).tolist() == [0, 2, 0]


def test_an_iterator_and_a_large_recurrent_state_are_named(capsys):
    def change(task):
        task.hidden = task.model[0].weight.sum() * torch.ones(2**19)

    through_a_file(lambda: iter(range(9)), change)
    warning = capsys.readouterr().err
    assert "task.own" in warning and "task.hidden" in warning


def test_a_flag_does_not_keep_a_resumed_run_from_opening_its_file():
    with Path("notes.txt").open("a") as file:
        _, task = through_a_file(bool, lambda task: vars(task).update(own=True, file=file))
    assert task.own is False


def test_a_new_buffer_stays_a_buffer_and_a_deleted_attribute_stays_away():
    def change(task):
        task.register_buffer("table", torch.ones(2), persistent=False)
        del task.own

    _, task = through_a_file(int, change)
    assert "table" in dict(task.named_buffers()) and "table" not in task.state_dict()
    assert not hasattr(task, "own")


@pytest.mark.parametrize("kind", ["subprocess:Popen", "tempfile:_TemporaryFileCloser", "os:system"])
def test_a_checkpoint_makes_no_object_that_acts(kind):
    task, entry = Regress(curve.mlp()), ("task", "own", ("new", 0, ("object", kind, [])))
    attributes.restore(task, {"attributes": {"ranks": [[entry]], "contents": {}}})
    assert not hasattr(task, "own")


@pytest.mark.parametrize(("make", "change"), [*map(becomes, NEW), *IN_PLACE])
def test_a_snapshot_names_a_change_and_undoes_it_in_place(make, change):
    task = Regress(curve.mlp())
    task.own = own = make()
    before = Snapshot.of(task)
    assert before.changes() == []
    change(task)
    assert {change.name[:8] for change in before.changes()} == {"task.own"}
    before.restore()
    assert task.own is own and repr(own) == repr(make()) and before.changes() == []


@given(st.integers(0, 9999), st.integers(0, 9999), st.sampled_from([torch.bool, torch.float32]))
def test_a_digest_knows_where_each_value_stands(one, other, dtype):
    first, second = (F.one_hot(torch.tensor(place), 10_000).to(dtype) for place in (one, other))
    assert (contents.digest(first) == contents.digest(second)) == (one == other)


# ---- Whole runs


class Curriculum(Regress):
    """It first changes late, in the task, in a layer and in `score`. Each rank has its own."""

    level = 1.0

    def __init__(self, model):
        super().__init__(model)
        self.history, self.dice = deque([1.0], maxlen=3), np.random.default_rng(0)
        self.dropout, self.bonus = nn.Dropout(0.0), 0.0

    def loss(self, batch):
        if self.training:
            kit.note("bonus", step=int(self.steps_done), bonus=self.bonus)
            if self.steps_done >= 2:
                self.history.append(batch[1].abs().mean().item() + self.dice.random())
        inputs = self.dropout(batch[0]) * self.level + self.bonus
        return super().loss((inputs, batch[1] * np.mean(self.history)))

    def after_step(self):
        if self.steps_done % 3 == 0:
            self.level, self.dropout.p = self.level + 0.5, self.dropout.p + 0.1

    def score(self, rows):
        self.bonus += 0.25
        return {"steps": self.steps_done}


class Probe(Callback):
    """It makes a layer and its optimizer at its first call."""

    layer = None

    def on_step(self, task, step):
        if self.layer is None:
            self.layer = nn.Linear(4, 1).to(task.steps_done.device)
            self.optimizer = torch.optim.Adam(self.layer.parameters())
        with torch.enable_grad():
            self.optimizer.zero_grad()
            (loss := self.layer(task.model[0].weight.detach()).square().sum()).backward()
        self.optimizer.step()
        return {"loss": loss.detach()}


PROBE = f"+callbacks.probe={{_target_:{__name__}.Probe,every:1}}"


@pytest.fixture
def runs(on_ranks):
    whole = curve.overrides(PROBE, task=Curriculum)
    half = [*whole, "trainer.max_steps=4"]
    calls = {"whole": whole, "half": [*half, "run_dir=resumed"], "resumed": whole, "left": half}
    return on_ranks("attributes", 3, calls)


@pytest.mark.thorough
def test_each_rank_resumes_with_its_own_attributes(runs):
    assert curve.error_of(runs, "resumed") is None
    assert len(set(map(repr, checkpoint(runs / "left")["attributes"]["ranks"]))) == 3
    assert_same_run(runs / "resumed", runs / "whole")


def test_what_score_changes_reaches_every_rank(runs):
    notes = read_notes(runs / "whole-notes", "bonus")
    assert len(notes) == 24 and all(note["bonus"] == 0.25 * (note["step"] >= 4) for note in notes)


def test_one_process_gives_the_score_that_three_ranks_with_their_own_attributes_gave(runs):
    logged = summary(runs / "whole")["metrics"]["val/loss"]
    step = summary(runs / "whole")["best"]["step"]
    model, val, saved = curve.mlp(), curve.Curve(23, seed=1), checkpoint(runs / "whole", "best.pt")
    model.load_state_dict(saved["model"])
    (history,) = [value[1] for path, _, value in saved["attributes"]["ranks"][0] if "hist" in path]
    inputs = val.inputs * (1 + step // 3 / 2) + 0.25 * (step // 4 - 1)
    expected = (model(inputs) - val.targets * np.mean(history)).square().mean()
    assert logged == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.thorough
def test_other_numbers_of_ranks_go_on_with_those_of_rank_0(runs, capsys):
    branch = [f"resume={runs / 'left/checkpoints/last.pt'}", "trainer.gpus=1"]
    train(PROBE, *branch, task=Curriculum)
    assert "All now take rank 0's" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_a_task_and_a_callback_resume_exactly(device):
    settings = [f"trainer.device={device}", "trainer.gpus=1", "trainer.deterministic=true"]
    assert_resumes_exactly(PROBE, *settings, task=Curriculum)


class Anneals(Regress):
    def __init__(self, model):
        super().__init__(model)
        model.temperature = 1.0

    def after_step(self):
        self.model.temperature += 1
        if self.steps_done == 6:
            self.late = 100

    def evaluate(self, batch):
        return {"loss": Mean(self.model.temperature + getattr(self, "late", 0), 1)}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_the_best_checkpoint_is_tested_and_opened_with_its_own_attributes(device):
    test = f"data.test={{_target_:{curve.path(curve.Curve)},size:5,seed:2}}"
    run = train(test, f"trainer.device={device}", "trainer.gpus=1", task=Anneals)
    assert run.summary["best"]["step"] == 4 and load_run("run").model.temperature == 5
    assert run.metrics["test/loss"] == evaluate(run).metrics["test/loss"] == 5


class Untidy(Regress):
    def __init__(self, model):
        super().__init__(model)
        self.table, self.lock, self.file = torch.randn(2**20), threading.Lock(), None
        self.calls = 0

    def loss(self, batch):
        self.file = self.file or Path("notes.txt").open("a")  # noqa: SIM115
        self.calls += self.training
        self.features = self.model(batch[0]).sum() * self.table
        self.model.attention = self.features.detach() * 2
        self.table = self.table.clone()  # as `to(device)` would
        return super().loss((batch[0] * (1 + self.calls / 8), batch[1]))


@pytest.mark.thorough
@pytest.mark.slow
def test_files_locks_activations_and_tables_neither_fail_a_run_nor_bloat_it(capsys, extra=()):
    assert_resumes_exactly("checkpoint.every=3", *extra, task=Untidy)
    assert max(path.stat().st_size for path in Path().glob("*/checkpoints/*.pt")) < 100_000
    assert "No checkpoint can hold" not in capsys.readouterr().err


class HooksLater(Regress):
    is_hooked = False

    def loss(self, batch):
        if not self.is_hooked:
            self.model[0].register_forward_hook(lambda *call: call[2] * 2)
            self.is_hooked = True
        return super().loss(batch)


class ChoosesAFunction(Regress):
    def after_step(self):
        self.activation = lambda inputs: inputs


@pytest.mark.slow
def test_a_flag_does_not_keep_a_resumed_run_from_adding_its_hook():
    assert_resumes_exactly(task=HooksLater)


@pytest.mark.slow
def test_a_function_that_training_makes_is_named_once(capsys):
    train(task=ChoosesAFunction)
    assert capsys.readouterr().err.count("task.activation") == 1


class CollectsInEvaluate(Regress):
    def __init__(self, model):
        super().__init__(model)
        self.seen = []

    def evaluate(self, batch):
        self.seen.append(len(batch[0]))
        if len(self.seen) == 3 and kit.fault("terminate", int(self.steps_done)):
            signal.raise_signal(signal.SIGTERM)
        return {"loss": self.loss(batch), "target": Rows(batch[1])}

    def score(self, rows):
        seen, self.seen = self.seen, []
        return {"seen": sum(seen)}


@pytest.mark.slow
def test_a_validation_that_is_cut_short_leaves_nothing_for_its_repetition(inject):
    inject(what="terminate", step=4, once=True)
    with pytest.raises(KeyboardInterrupt):
        train(task=CollectsInEvaluate)
    assert checkpoint("run")["owes_validation"]
    lines = train(task=CollectsInEvaluate).history
    assert [line["val/seen"] for line in lines if "val/seen" in line] == [23, 23]
