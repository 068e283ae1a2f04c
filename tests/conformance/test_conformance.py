"""Each case of table.py: by a plain loop, on 1 and 3 ranks, and with a resume."""

import pytest
import torch

from instep import Mean, Phase, Task, load_run
from tests import curve
from tests.conformance.plain_loop import plain_loop
from tests.conformance.table import CASES
from tests.helpers import assert_same_run

pytestmark = pytest.mark.thorough


def model(case):
    return CASES[case].new_model()


def collate(samples, case):
    return CASES[case].collate(samples)


class Adapter(Task):
    def __init__(self, model, case):
        super().__init__(model)
        self.case = CASES[case]

    def loss(self, batch):
        return Mean(*self.case.loss(self.model, batch))

    def phases(self):
        case, groups = self.case, self.parameters()
        if case.optimizers:
            groups = [{"params": p, "optimizer": make} for p, make in case.optimizers(self.model)]
        if case.thaw:
            late = set(self.model.get_submodule(case.thaw[0]).parameters())
            groups = [
                {
                    "params": [w for w in self.parameters() if w in late],
                    "frozen_steps": case.thaw[1],
                },
                {"params": [w for w in self.parameters() if w not in late]},
            ]
        return [Phase(groups, case.optimizer, case.scheduler)]


def calls(names=CASES):
    listed = {}
    for name in names:
        case = CASES[name]
        own = [f"+{key}.case={name}" for key in ("model", "task", "data.collate")]
        own.append(f"data.num_workers={case.workers}")
        whole = curve.overrides(*own, task=Adapter, model=model, data=case.data, collate=collate)
        # A save after every step stands for saves by the clock, which must change nothing.
        broken = [*whole, f"run_dir={name}-resumed", "checkpoint.every=1"]
        listed |= {name: whole, f"{name}-half": [*broken, "trainer.max_steps=4"]}
        listed[f"{name}-resumed"] = broken
    return listed


ALONE = pytest.param(1, marks=[pytest.mark.xdist_group("table-1"), pytest.mark.lengthy])


@pytest.fixture(params=[ALONE, pytest.param(3, marks=pytest.mark.xdist_group("table-3"))])
def runs(on_ranks, request):
    return on_ranks("conformance", request.param, calls())


@pytest.mark.parametrize("name", CASES)
def test_a_run_gives_the_plain_loops_result(runs, name):
    assert curve.error_of(runs, name) is None
    expected, losses = plain_loop(name)
    saved = {k: v for k, v in curve.weights(runs / name).items() if torch.is_tensor(v)}
    torch.testing.assert_close(saved, expected, rtol=1e-4, atol=1e-5)
    ours = [line["val/loss"] for line in load_run(runs / name).history if "val/loss" in line]
    assert ours == pytest.approx(losses, rel=1e-4) and losses[0] != losses[1]


@pytest.mark.parametrize("name", CASES)
def test_a_resumed_run_is_the_unbroken_one(runs, name):
    assert curve.error_of(runs, f"{name}-resumed") is None
    assert "Resuming at step 4" in (runs / f"{name}-resumed" / "log.txt").read_text()
    assert_same_run(runs / f"{name}-resumed", runs / name)
