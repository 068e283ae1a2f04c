"""`trainer.slices`: the same bits on any number of ranks."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from instep import (
    Callback,
    Mean,
    Phase,
    Plan,
    Refused,
    RunFailed,
    Sum,
    evaluate,
    fit,
    load_config,
)
from tests import ROOT, curve, kit
from tests.engine import test_attributes
from tests.helpers import (
    TRAIN,
    assert_same_run,
    can_use,
    checkpoint,
    experiments,
    fit_tiny,
    largest_gap,
    read_notes,
    summary,
    usable,
)
from tests.nccl import by_hand, two_ranks

SKIPS = can_use(["trainer.skip_nonfinite=1"])


def spectral():
    """Its forward pass reads and writes its buffers."""
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16))
    return nn.Sequential(layer, nn.BatchNorm1d(16, momentum=None), nn.ReLU(), nn.Linear(16, 3))


class SetsItselfUp(nn.Linear):
    """From its first batch, as ActNorm does."""

    def __init__(self):
        super().__init__(8, 3)
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, points):
        if not self.ready:
            self.bias.data.copy_(-super().forward(points).mean(0))
            self.ready.fill_(True)
        return super().forward(points)


class Renormalises(nn.Linear):
    """max_norm changes the rows that a batch reads, in every step."""

    def __init__(self):
        super().__init__(8, 3)
        self.table = nn.Embedding(40, 8, max_norm=0.5)

    def forward(self, points):
        return super().forward(points + self.table((points[:, 0] * 9).long() % 40))


class Centres(kit.Scripted):
    """after_step moves a buffer by what the loss has kept, as DINO does."""

    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("centre", torch.zeros(3))
        self.seen = 0

    def loss(self, batch):
        logits, self.seen = self.model(batch[0]), self.seen + int(batch[2].sum())
        self.latest = logits.detach().mean(0)
        shifted = logits - self.centre + self.seen % 3 * torch.arange(3)
        return Mean.of(F.cross_entropy(shifted, batch[1], reduction="none"))

    def after_step(self):
        self.centre.lerp_(self.latest + torch.rand(3), 0.5)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class Rare(kit.Scripted):
    """A weight and a metric that only a few samples reach, and one sample whose loss is NaN."""

    def __init__(self, model):
        super().__init__(model)
        self.extra = nn.Parameter(torch.ones(()))

    def loss(self, batch):
        mean, logged = super().loss(batch), {"indices": Sum(batch[2].sum() / 7)}
        if (batch[2] % 29 == 0).any():
            mean, logged = Mean(mean.total + self.extra**2, mean.count), {"a_rare": Sum(0.1)}
        is_bad = SKIPS and 100 in batch[2]
        return {"loss": Mean(mean.total * torch.nan, 1) if is_bad else mean} | logged


class SharesBetweenPhases(kit.Scripted):
    """As a GAN does that makes its fakes once for both of its losses."""

    def phases(self):
        body, head = self.model[0].parameters(), self.model[-1].parameters()
        return [Phase(body, loss=self.first, name="body"), Phase(head, loss=self.then, name="head")]

    def first(self, batch):
        self.features, self.indices = self.model[2](self.model[0](batch[0])), batch[2]
        return Mean.of(F.cross_entropy(self.model[-1](self.features), batch[1], reduction="none"))

    def then(self, batch):
        assert torch.equal(self.indices, batch[2])
        logits = self.model[-1](self.features.detach())
        return Mean.of(F.cross_entropy(logits, batch[1], reduction="none"))


class RemembersLater(kit.Scripted):
    scale = 1.0

    def loss(self, batch):
        if self.training and self.steps_done >= 5:
            self.scale *= 0.9
        return super().loss((batch[0] * self.scale, *batch[1:]))


class KeepsItsHistory(kit.Scripted):
    def __init__(self, model):
        super().__init__(model)
        self.history, self.dice = [1.0], torch.Generator().manual_seed(0)

    def loss(self, batch):
        self.history.append(batch[0].mean().item() + torch.rand((), generator=self.dice).item())
        return super().loss((batch[0] * self.history[-2], *batch[1:]))


class CachesActivations(kit.Scripted):
    def __init__(self, model):
        super().__init__(model)
        self.outputs = {}
        model[0].register_forward_hook(lambda *call: self.outputs.update(first=call[2].detach()))

    def after_step(self):
        self.model[0].bias.mul_(0.99)


class Shakes(Callback):
    def on_step(self, task, step):
        task.model[0].weight.add_(torch.randn(64, 8) / 100)
        return {"size": task.model[0].weight.norm()}


def mix_up(samples):
    points, *rest = default_collate(samples)
    return points + torch.rand(()) * points.flip(0), *rest


def tiny(*extra, **targets):
    named = [f"{section}._target_={curve.path(target)}" for section, target in targets.items()]
    return ["experiment=tiny", "trainer.max_steps=14", "trainer.slices=7", *named, *extra]


SMALL = [
    *("trainer.slices=8", "trainer.max_steps=6", "trainer.val_every=3", "trainer.log_every=2"),
    *("data.batch_size=21", "trainer.eval_samples=50", "data.eval_batch_size=7"),
    *("trainer.device=cpu", "logger=none"),
]
CNN = [
    "model.width=4",
    "model.hidden=16",
    "data.augment=true",
    "task.ema=0.9",
    "trainer.clip_norm=1",
]
GPT = ["model.dropout=0.1", "model.layers=1", "model.width=16", "task.sample_length=3"]
EXAMPLES = experiments({"gan": [], "shakespeare": [f"data.root={ROOT / 'README.md'}", *GPT]})
SHIPPED = {name: [*words, *SMALL] for name, words in {"classify": CNN, **EXAMPLES}.items()}
SHIPPED["control"] = [*SHIPPED["classify"], "trainer.slices=null"]
STREAM = ["~data.train", "+data.train={_target_:tests.kit.Stream,size:99}", "data.sharded=false"]
FIRST_COUNTS = "trainer.rank_zero_buffers=true"
OTHERS = {
    "attributes": tiny(task=RemembersLater),
    "own_attributes": tiny(FIRST_COUNTS, task=KeepsItsHistory),
    "activations": tiny(task=CachesActivations),
    "early_stop": tiny(
        *("trainer.val_every=2", "+early_stop=loss", "early_stop.patience=1"),
        "early_stop.min_delta=100",  # no curve gains that much
        f"+callbacks.shake={{_target_:{curve.path(Shakes)},every:3}}",
    ),
    "bf16": tiny("trainer.precision=bf16", *usable("optimizer=muon")),
    "fp16": tiny("trainer.precision=fp16", "trainer.clip_norm=0.5"),
    "counts": tiny(task=kit.Weighted),
    "spectral": tiny("model=bare", model=spectral),
    "first_batch": tiny("model=bare", FIRST_COUNTS, model=SetsItselfUp),
    "max_norm": tiny("model=bare", FIRST_COUNTS, model=Renormalises),
    "after_step": tiny(FIRST_COUNTS, task=Centres),
    "phases": tiny(FIRST_COUNTS, task=SharesBetweenPhases),
    "rare": tiny(*usable("trainer.skip_nonfinite=2"), task=Rare),
    "stream": tiny(*STREAM, f"data.collate={{_target_:{curve.path(mix_up)},_partial_:true}}"),
}


def runs(on_ranks, ranks):
    return on_ranks("slices", ranks, SHIPPED if ranks == 8 else SHIPPED | OTHERS)


@pytest.mark.xdist_group("slices")
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, 3) for name in ("classify", *EXAMPLES, *OTHERS)),
        *(pytest.param(name, 8, marks=pytest.mark.lengthy) for name in ("classify", *EXAMPLES)),
    ],
)
def test_the_bits_are_those_of_one_rank(on_ranks, name, ranks):
    ours, alone = (runs(on_ranks, count) for count in (ranks, 1))
    assert curve.error_of(ours, name) is None and summary(ours / name)["world_size"] == ranks
    assert_same_run(ours / name, alone / name)
    assert summary(ours / name)["weights_hash"] == summary(alone / name)["weights_hash"]


@pytest.mark.xdist_group("slices")
@pytest.mark.parametrize("counts", [(1, 3), pytest.param((1, 3, 8), marks=pytest.mark.lengthy)])
def test_the_cases_are_what_they_claim_and_without_the_key_the_ranks_differ(on_ranks, counts):
    controls = [runs(on_ranks, ranks) / "control" for ranks in counts]
    assert len({summary(folder)["weights_hash"] for folder in controls}) == len(counts)
    assert len({(folder / "metrics.jsonl").read_text() for folder in controls}) == len(counts)
    assert summary(runs(on_ranks, 3) / "early_stop")["status"] == "early_stopped"
    assert not SKIPS or summary(runs(on_ranks, 3) / "rare")["skipped"]["steps"]


@pytest.mark.thorough
def test_the_number_of_ranks_may_change_at_every_resume(tiny):
    settings = ["trainer.slices=5", "trainer.clip_norm=0.3", "trainer.max_steps=12"]
    whole = fit_tiny("whole", *settings)
    for ranks, step in ((2, 1), (5, 5), (3, 9)):  # each stops between two logged lines
        stop = {"what": "terminate", "step": step, "rank": 0}
        tiny(*settings, f"trainer.gpus={ranks}", fault=stop).ends(143)
    output = tiny(*settings, env={"OMP_NUM_THREADS": "2"}).ends().output
    launches = json.loads(Path("run/run.json").read_text())["launches"]
    assert [launch["ranks"][0] for launch in launches] == list("2531")
    assert_same_run("run", "whole")
    assert f"hash  {whole.summary['weights_hash']}" in output


@pytest.mark.slow
def test_the_gradient_is_the_whole_batchs_and_the_statistics_are_the_first_slices():
    settings = [
        "optimizer=sgd",
        "schedule=constant",
        "trainer.max_steps=13",
        "data.train.noisy=false",
    ]
    plain = [*settings, "model.plain=true", "task._target_=tests.kit.Weighted"]
    fit_tiny("sliced", *plain, "trainer.slices=7")
    fit_tiny("whole", *plain)
    assert largest_gap(checkpoint("sliced")["model"], checkpoint("whole")["model"]) < 1e-6

    fit_tiny("norm", *settings, "trainer.slices=4", "optimizer.lr=0", "trainer.max_steps=3")
    saved, norm, points = checkpoint("norm")["model"], nn.BatchNorm1d(64), kit.Points(211).points
    for batch in islice(Plan(0, 16, 1).train_indices(211, 0), 3):
        norm(F.linear(points[batch[:4]], saved["0.weight"], saved["0.bias"]))
    torch.testing.assert_close(saved["1.running_var"], norm.running_var)
    assert saved["1.num_batches_tracked"] == 3


class Draws(curve.Regress):
    def loss(self, batch):
        if self.training:
            settings = [torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()]
            kit.note("drawn", number=torch.rand(()).item(), settings=settings)
        return super().loss(batch)


def test_every_slice_draws_other_numbers_and_torch_is_set_up_for_the_run_alone(inject):
    notes = inject()
    torch.set_num_threads(2)
    try:
        curve.train("trainer.slices=5", task=Draws)
        assert torch.get_num_threads() == 2 and not torch.are_deterministic_algorithms_enabled()
    finally:
        torch.set_num_threads(1)
    drawn = read_notes(notes, "drawn")
    assert len({note["number"] for note in drawn}) == 40
    assert all(note["settings"] == [1, True] for note in drawn)


def test_the_hash_follows_every_bit_of_the_weights():
    from instep.engine.weights import short_hash

    run = curve.train()
    saved = checkpoint(run.folder)
    assert short_hash(saved) == run.summary["weights_hash"]
    saved["model"]["4.bias"].view(torch.int32).bitwise_xor_(1)
    assert short_hash(saved) != run.summary["weights_hash"]


# ---- What cannot keep the promise


class ClampsLater(kit.Scripted):
    def misbehave(self, step):
        if step == 5:
            self.model[0].weight.data.clamp_(-0.1, 0.1)


def synced():
    return nn.SyncBatchNorm.convert_sync_batchnorm(kit.Net())


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (tiny("trainer.accumulate=2"), "cannot be combined with trainer.accumulate"),
        (tiny("trainer.sync_batchnorm=true"), "cannot be combined with trainer.sync_batchnorm"),
        (tiny("trainer.compile=true"), "cannot be combined with trainer.compile"),
        (tiny("trainer.slices=17"), "only 16 samples"),
        (tiny("trainer.gpus=8"), "at most 7 ranks"),
        (tiny(*STREAM, "data.sharded=true"), "shards itself"),
        (tiny("model=bare", model=synced), "SyncBatchNorm"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(overrides, named):
    with pytest.raises(Refused, match=named):
        fit_tiny("run", *overrides[1:])
    assert not Path("run").exists()


@pytest.mark.parametrize(("first", "then"), [(4, 2), (4, "null"), ("null", 4)])
def test_the_key_cannot_change_on_a_resume(first, then):
    fit_tiny("run", "trainer.max_steps=1", f"trainer.slices={first}")
    with pytest.raises(Refused, match=f"trainer.slices: {first} -> {then}"):
        fit_tiny("run", f"trainer.slices={then}")


def test_a_loss_that_begins_to_change_weights_late_is_named():
    with pytest.raises(RunFailed, match="changed a weight by step 7"):  # the next save
        fit_tiny("run", *tiny(task=ClampsLater)[1:])


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"task": KeepsItsHistory}, "task.history"),
        ({"task": Centres}, "task.latest"),
        ({"model": SetsItselfUp}, "task.model.bias"),
    ],
)
def test_slices_that_leave_different_values_end_the_run(parts, named):
    with pytest.raises(RunFailed, match=rf"(?s)By step 1, the slices.*{named}.*gather"):
        fit_tiny("run", *tiny(*["model=bare"] * ("model" in parts), **parts)[1:])


def test_a_counter_counts_steps_and_not_slices():
    fit_tiny("run", *tiny(task=RemembersLater)[1:])
    (entries,) = checkpoint("run")["attributes"]["ranks"]
    assert entries == [("task", "scale", pytest.approx(0.9**9))]


class OwnCollective(kit.Scripted):
    def after_step(self):
        dist.all_reduce(torch.zeros(1))


def test_a_collective_of_the_tasks_own_is_refused(start):
    words = ["--config-dir", ROOT / "tests" / "conf", *tiny(task=OwnCollective), "trainer.gpus=2"]
    assert "own collective" in start(*TRAIN, *words).ends(2).output


@pytest.mark.thorough
@pytest.mark.slow
def test_an_evaluation_may_have_more_ranks_than_slices_and_is_exact():
    run = fit_tiny("run", "trainer.slices=1", "trainer.max_steps=3", "data.eval_batch_size=3")
    scores = evaluate(run, ["trainer.gpus=2", "trainer.device=cpu"]).metrics
    assert scores["test/loss"] == run.metrics["test/loss"]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "precision"),
    list(zip(["classify", *EXAMPLES], ["fp16", "fp32", "bf16"], strict=False)),
)
def test_two_nccl_ranks_give_the_bits_of_one(start, name, precision):
    words = [*SHIPPED[name], "trainer.slices=5", "trainer.device=cuda", "trainer.gpus=1"]
    words.append(f"trainer.precision={precision}")
    fit(load_config([*words, "run_dir=one"]))
    for node in two_ranks(start, by_hand(*words, "run_dir=two")):
        node.ends()
    assert_same_run("two", "one")


@pytest.mark.slow
def test_files_locks_and_tables_in_a_task_do_no_harm(capsys):
    test_attributes.test_files_locks_activations_and_tables_neither_fail_a_run_nor_bloat_it(
        capsys, ["trainer.slices=2"]
    )
