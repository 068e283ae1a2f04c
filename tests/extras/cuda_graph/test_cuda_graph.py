"""On a GPU: a replayed step against the eager one."""

import json
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from instep import Callback, Mean, Phase, Task, fit, load_config
from instep.tasks.classify import Classify
from tests import ROOT
from tests.helpers import (
    CONF,
    GPU,
    TORCHRUN,
    assert_same_bits,
    assert_same_run,
    can_use,
    checkpoint,
    experiments,
    largest_gap,
    narrow_if_made_up,
    needs,
    summary,
)
from tests.nccl import by_hand, two_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SMALL = ["data.batch_size=8", "trainer.eval_samples=8"]
UNEVEN_BATCH = f"data.batch_size={31 if GPU == 'spare' else 127}"
BASE = [
    "trainer.max_steps=30",
    "trainer.val_every=12",
    "trainer.log_every=5",
    "trainer.deterministic=true",
    "trainer.cuda_graph=auto",
    "logger=none",
    *(SMALL if GPU == "spare" else []),
]
LOADER = [
    "data=dataset",
    "++data.train={_target_:tests.extras.cuda_graph.test_cuda_graph.Pictures}",
    "data.batch_size=32",
    "data.num_workers=2",
]
WORK = {
    "dropout and a schedule": ["schedule.warmup_steps=8", "data.augment=true"],
    "fp32": ["trainer.precision=fp32"],
    "fp16 and clipping": ["trainer.precision=fp16", "trainer.clip_norm=0.5"],
    "fp16 and SGD": ["trainer.precision=fp16", "optimizer=sgd"],
    "accumulation": ["trainer.accumulate=3", UNEVEN_BATCH, "trainer.clip_norm=0.5"],
    "plateau": ["schedule=plateau", "schedule.patience=1", "schedule.min_delta=9"],
    "EMA": ["task.ema=0.9"],
    "a callback": ["callbacks=histograms", "callbacks.histograms.every=7"],
    "a callback that prunes": [f"+callbacks.prune={{_target_:{__name__}.Prune,every:7}}"],
    "ResNet": ["model=resnet18", "task.backbone_lr_scale=0.1"],
    "skipping bad steps": ["trainer.skip_nonfinite=1", "task.ema=0.9", "trainer.clip_norm=0.5"],
    "a torch scheduler": [
        *("schedule=torch", "schedule._target_=torch.optim.lr_scheduler.StepLR"),
        "+schedule.step_size=7",
    ],
    "thawing": [f"task._target_={__name__}.ThawsLater"],
    "two fused optimizers": [f"task._target_={__name__}.TwoOptimizers"],
    "a task that changes its batch": [*LOADER, f"task._target_={__name__}.Pops"],
    "a DataLoader": LOADER,
    "batches of two shapes": [
        *LOADER,
        "model=deep_cnn",
        "model.widths=[4,8]",
        f"+callbacks.look={{_target_:{__name__}.LooksAtGradients,every:5}}",
        "++data.collate={_target_:tests.extras.cuda_graph.test_cuda_graph.Cropping}",
    ],
}
EXAMPLES = {
    "gan": [],
    "retrieval": [],
    "shakespeare": [f"data.root={ROOT / 'LICENSE'}", "model.dropout=0.1", "task.sample_length=5"],
}
WORK |= experiments(EXAMPLES)
WORK = {name: overrides for name, overrides in WORK.items() if can_use(overrides)}


class Pictures(torch.utils.data.Dataset):
    targets = torch.arange(400) % 4

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.randn(1, 16, 16) + self.targets[index], self.targets[index]


class Cropping:
    def __call__(self, samples):
        images, labels = torch.utils.data.default_collate(samples)
        return images[..., :12] if labels[0] == 0 else images, labels


class Prune(Callback):
    def on_step(self, task, step):
        task.model.head.weight[0] = 0
        return {"noise": torch.rand((), device=task.steps_done.device)}


class Pops(Classify):
    def loss(self, batch):
        labels = batch.pop()
        return super().loss((batch.pop(), labels))


class LooksAtGradients(Callback):
    def on_step(self, task, step):
        return {"sum": sum(weight.grad.sum() for weight in task.parameters())}


class LessDropout(Callback):
    def on_step(self, task, step):
        for module in task.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p /= 2


class Unreplayable(Task):
    def __init__(self, model, habit):
        super().__init__(model)
        self.habit, self.calls, self.dice = habit, 0, np.random.default_rng(0)

    def loss(self, batch):
        losses = F.cross_entropy(self.model(batch[0]), batch[1], reduction="none")
        if self.habit == "reads" and losses.mean() > 1:
            losses = losses / 2
        if self.habit == "draws":
            losses = losses * np.random.uniform()
        if self.habit == "mixes" and self.training:
            losses = losses * self.dice.beta(2, 2)
        if self.habit == "counts" and self.training:
            self.calls += 1
            losses = losses / self.calls
        if self.habit == "waits":
            torch.get_device_module(GPU).synchronize()
        return Mean.of(losses)


def head_and_rest(model):
    head = set(model.head.parameters())
    return list(model.head.parameters()), [w for w in model.parameters() if w not in head]


class ThawsLater(Classify):
    def phases(self):
        head, rest = head_and_rest(self.model)
        return [Phase([{"params": head}, {"params": rest, "frozen_steps": 9}])]


class TwoOptimizers(Classify):
    def phases(self):
        head, rest = head_and_rest(self.model)
        sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
        return [Phase([{"params": head, "optimizer": sgd}, {"params": rest}])]


class PoisonsStep9(Classify):
    def loss(self, batch):
        poison = torch.where((self.steps_done == 8) & self.training, torch.nan, 1.0)
        return super().loss((batch[0] * poison, batch[1]))


class NeverWaits(Classify):
    """Makes torch raise at any wait for the GPU, between two of the ranks' polls."""

    def loss(self, batch):
        STEPS.append(None)
        mode = "error" if len(STEPS) in WATCHED else "default"
        torch.get_device_module(GPU).set_sync_debug_mode(mode)
        return super().loss(batch)


STEPS, WATCHED = [], range(130, 200)


def train(folder, *overrides):
    config = load_config([*BASE, "trainer.gpus=1", f"run_dir={folder}", *overrides], CONF)
    return fit(narrow_if_made_up(config))


SLOWEST = ["ResNet", "fp32", "fp16 and SGD", "shakespeare", "a callback", "plateau"]
SLOWEST += ["gan", "retrieval", "a torch scheduler", "a DataLoader", "skipping bad steps"]


def lengthy_if_made_up(names, slowest):
    marks = [pytest.mark.lengthy] * (GPU == "spare")
    return [pytest.param(name, marks=marks * (name in slowest)) for name in names]


@pytest.mark.parametrize("work", lengthy_if_made_up(WORK, SLOWEST))
def test_the_graph_gives_the_bits_of_the_eager_step(work, capsys):
    train("graph", *WORK[work])
    shown = capsys.readouterr().out
    assert "replays as one CUDA graph" in shown and "runs eagerly" not in shown
    train("eager", *WORK[work], "trainer.cuda_graph=false")
    assert "CUDA graph" not in capsys.readouterr().out
    assert_same_run("graph", "eager")


RESUMED = ["dropout and a schedule", "fp16 and SGD", "EMA", "a DataLoader"]


@pytest.mark.parametrize("work", lengthy_if_made_up(RESUMED, RESUMED[1:]))
def test_a_resumed_graph_gives_the_bits_of_an_unbroken_one(work):
    train("unbroken", *WORK[work])
    for _ in range(2):
        assert train("broken", *WORK[work], "trainer.max_time=0.01s").status == "interrupted"
    train("broken", *WORK[work])
    assert_same_run("broken", "unbroken")


@pytest.mark.parametrize(
    ("habit", "why"),
    [
        ("reads", "waits for the GPU at test_cuda_graph.py"),
        ("draws", "draws random numbers on the CPU"),
        ("mixes", "changes task.dice in Python"),
        ("counts", "changes task.calls in Python"),
        ("waits", "because"),
    ],
)
def test_a_task_that_cannot_be_captured_runs_eagerly_and_says_why(habit, why, capsys):
    task = ["task=scripted", f"task._target_={__name__}.Unreplayable", f"+task.habit={habit}"]
    train("auto", *task)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "CUDA graph" in line]
    assert "runs eagerly" in line and why in line
    train("eager", *task, "trainer.cuda_graph=false")
    assert_same_run("auto", "eager")


def test_a_callback_that_changes_a_python_attribute_ends_the_graph_and_says_so(capsys):
    callback = f"+callbacks.less={{_target_:{__name__}.LessDropout,every:7}}"
    train("auto", callback)
    assert re.search(r"callback changed task\.model\.\S+\.p in", capsys.readouterr().out)
    train("eager", callback, "trainer.cuda_graph=false")
    assert_same_run("auto", "eager")


class CoolsInScore(Classify):
    def score(self, rows):
        self.label_smoothing += 0.1
        return {}


def test_a_validation_that_changes_a_python_attribute_ends_the_graph(capsys):
    train("auto", f"task._target_={__name__}.CoolsInScore")
    assert "a validation or a callback changed task.label_smoothing" in capsys.readouterr().out
    train("eager", f"task._target_={__name__}.CoolsInScore", "trainer.cuda_graph=false")
    assert_same_run("auto", "eager")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@needs("skipping")
def test_a_replayed_step_that_is_not_finite_changes_nothing(precision, capsys):
    settings = [f"task._target_={__name__}.PoisonsStep9", *WORK["skipping bad steps"]]
    settings += ["schedule=constant", f"trainer.precision={precision}"]
    assert train("after", *settings, "trainer.max_steps=9").summary["skipped"]["steps"] == [9]
    assert "replays as one CUDA graph" in capsys.readouterr().out
    train("before", *settings, "trainer.max_steps=8")
    for key in ("model", "task", "phases"):
        assert_same_bits(checkpoint("after")[key], checkpoint("before")[key])


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        pytest.param(["optimizer=muon"], "neither fused nor capturable", marks=needs("muon")),
        (
            [
                *("schedule=torch", "schedule._target_=torch.optim.lr_scheduler.OneCycleLR"),
                "+schedule.max_lr=0.01",
            ],
            "the scheduler changes more than the learning rate",
        ),
    ],
)
def test_an_optimizer_or_scheduler_that_a_graph_would_freeze_runs_eagerly(overrides, why, capsys):
    train("auto", *overrides)
    assert why in capsys.readouterr().out
    train("eager", *overrides, "trainer.cuda_graph=false")
    assert_same_run("auto", "eager")


WAITLESS = ["fp16 and clipping", "skipping bad steps", "accumulation", "EMA"]


@pytest.mark.parametrize("work", lengthy_if_made_up(WAITLESS, WAITLESS[1:]))
def test_no_step_waits_for_the_gpu(work, monkeypatch):
    from instep.engine.stopping import StopSync

    agree = StopSync.agree

    def agree_and_wait_long(self, *arguments):
        decision = agree(self, *arguments)
        self.next_step = 1000
        return decision

    monkeypatch.setattr(StopSync, "agree", agree_and_wait_long)
    STEPS.clear()
    long = ["trainer.max_steps=210", "trainer.val_every=999", "trainer.log_every=999"]
    try:
        run = train(
            "run",
            *WORK[work],
            *long,
            f"task._target_={__name__}.NeverWaits",
            "trainer.cuda_graph=false",
        )
    finally:
        torch.get_device_module(GPU).set_sync_debug_mode("default")
    assert run.status == "finished" and len(STEPS) > WATCHED.stop


@pytest.mark.cuda
def test_checkpoints_move_between_compiled_graphed_eager_and_cpu_runs(capsys):
    common = ["model=mlp", "optimizer=sgd", "schedule=constant", "trainer.precision=fp32"]
    train("eager", *common, "trainer.max_steps=50", "trainer.cuda_graph=false")
    modes = [
        ["trainer.compile=true"],
        ["trainer.compile=true", "trainer.cuda_graph=false"],
        ["trainer.device=cpu"],
        [],
        ["trainer.cuda_graph=false"],
    ]
    for number, mode in enumerate(modes, 1):
        train("mixed", *common, f"trainer.max_steps={10 * number}", *mode)
    assert capsys.readouterr().out.count("replays as one CUDA graph") == 2
    assert largest_gap(checkpoint("mixed")["model"], checkpoint("eager")["model"]) < 1e-4


@pytest.mark.cuda
def test_a_compiled_graph_gives_the_bits_of_the_compiled_step():
    train("graph", "trainer.compile=true")
    train("eager", "trainer.compile=true", "trainer.cuda_graph=false")
    assert_same_run("graph", "eager")


def test_the_graph_is_off_by_default_and_a_run_that_waits_for_python_suggests_it(capsys):
    words = ["model=mlp", "logger=none", "trainer.gpus=1", "trainer.max_steps=300"]
    fit(load_config(words))
    shown = capsys.readouterr().out
    assert "replays" not in shown and shown.count("`cuda_graph` can help") == 1
    fit(load_config([*words, "trainer.cuda_graph=auto"]))
    assert "`cuda_graph` can help" not in capsys.readouterr().out


@needs("check")
@pytest.mark.cuda
def test_the_check_compares_two_nccl_ranks_and_their_graph(start):
    first, _ = (node.ends(None) for node in two_ranks(start, by_hand("--check")))
    for finding in ("16 steps", "A resume", "The CUDA graph"):  # sockets may fail the bandwidth
        assert f"pass  {finding}" in first.output


@pytest.mark.cuda
def test_two_nccl_ranks_match_one_process_and_their_graph_the_eager_step(start, tmp_path):
    plain = [*BASE, "model=mlp", "optimizer=sgd", "trainer.precision=fp32", "data.batch_size=127"]
    kinds = {
        name: [*BASE, *WORK[name]]
        for name in (
            "accumulation",
            "fp16 and SGD",
            "EMA",
            "a callback",
            "gan",
            "shakespeare",
            "thawing",
            "skipping bad steps",
        )
        if name in WORK
    }
    kinds["synced"] = [
        *BASE,
        "trainer.sync_batchnorm=true",
        "model.dropout=0",
        "optimizer=sgd",
        "optimizer.lr=0.003",
        "trainer.precision=fp32",
    ]
    calls = {"plain": plain, "stopped": [*kinds["EMA"], "trainer.max_time=0.01s"]}
    for number, overrides in enumerate(kinds.values()):
        calls |= {
            f"{mode}{number}": [*overrides, f"trainer.cuda_graph={mode}"]
            for mode in ("true", "false")
        }
    calls["./stopped"] = [*kinds["EMA"], "trainer.cuda_graph=true"]
    (tmp_path / "calls.json").write_text(
        json.dumps({k: {"overrides": v} for k, v in calls.items()})
    )

    def words(node, port):
        rendezvous = [
            "--nnodes=2",
            f"--node-rank={node}",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        return [*TORCHRUN, *rendezvous, "-m", "tests.on_ranks", "calls.json"]

    first, _ = [node.ends() for node in two_ranks(start, words)]
    assert first.output.count("replays as one CUDA graph") >= len(kinds), first.output
    for number in range(len(kinds)):
        assert_same_run(f"true{number}", f"false{number}")
    assert_same_run("stopped", "false2")
    for name, overrides in (("plain", plain), (f"false{len(kinds) - 1}", kinds["synced"])):
        assert summary(name)["world_size"] == 2
        alone = train(f"alone-{name}", *overrides)
        assert largest_gap(checkpoint(name)["model"], checkpoint(alone.folder)["model"]) < 2e-3
