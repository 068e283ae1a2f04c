import json
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch

from instep import (
    Mean,
    Refused,
    RunFailed,
    evaluate,
    fit,
    gather,
    load_config,
    load_run,
)
from instep.utils import seeding
from tests import kit
from tests.helpers import CONF, LOCAL, TORCHRUN, fit_tiny, summary

pytestmark = pytest.mark.slow

SCRIPT = f"""
import json, os
import tests
from instep import evaluate, fit, load_config

print("THE SCRIPT RUNS")
two = ["trainer.gpus=2", "trainer.device=cpu"]
config = load_config(["experiment=tiny", *two], {str(CONF)!r})
before = evaluate("earlier", two)
first = fit(config)
again = evaluate(first, two)
config.seed = 1
second = fit(config)
runs = (before, first, again, second)
with open(f"result-{{os.environ.get('RANK', 0)}}.json", "w") as file:
    facts = [[str(r.folder), r.summary["world_size"], r.metrics["test/loss"]] for r in runs]
    json.dump(facts, file)
"""


@pytest.mark.parametrize(
    "launcher",
    [
        (sys.executable,),
        pytest.param((*TORCHRUN, *LOCAL, "--nproc-per-node=2"), marks=pytest.mark.lengthy),
    ],
    ids=["python", "torchrun"],
)
@pytest.mark.thorough
def test_test_fit_test_fit_in_a_script_with_no_main_guard(start, unbroken, launcher):
    earlier = fit_tiny("earlier")
    Path("script.py").write_text(SCRIPT)
    output = start(*launcher, "script.py").ends().output
    results = [json.loads(path.read_text()) for path in Path().glob("result-*.json")]
    assert output.count("THE SCRIPT RUNS") == len(results) == (1 if len(launcher) == 1 else 2)
    assert all(result == results[0] for result in results)
    folders, sizes, (before, first, again, second) = zip(*results[0], strict=True)
    assert len(set(folders)) == 4 and set(sizes) == {2}
    assert before == pytest.approx(earlier.metrics["test/loss"], rel=1e-12)
    assert first == again == summary(unbroken(2))["metrics"]["test/loss"] != second


def test_five_folds_are_five_trainings():
    settings = ["data.val=null", "data.folds=5", "trainer.max_steps=3"]
    runs = [
        fit(load_config(["experiment=tiny", *settings, f"data.fold={fold}"], CONF))
        for fold in range(5)
    ]
    assert len({run.folder for run in runs}) == len({run.metrics["val/loss"] for run in runs}) == 5
    assert sum(run.metrics["val/samples"] for run in runs) == 211


def test_a_ranks_failure_arrives_as_an_exception(inject):
    inject(what="raise", rank=1, step=3)
    with pytest.raises(RunFailed, match=r"(?s)Rank 1 on .* at step 3.*own mistake"):
        fit_tiny("run", "trainer.gpus=2")


@pytest.mark.thorough
def test_an_interrupt_stops_the_ranks_and_reaches_the_caller(start):
    code = f"""
import tests, signal
from instep import fit, load_config
try:
    fit(load_config(["experiment=tiny", "trainer.gpus=2", "run_dir=run"], {str(CONF)!r}))
except KeyboardInterrupt:
    print("CAUGHT", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
    caller = start(sys.executable, "-c", code, fault={"what": "dawdle", "step": 15})
    caller.wait_for_note("dawdling", 2)
    caller.process.send_signal(signal.SIGINT)
    assert (
        "CAUGHT True" in caller.ends().output
        and "Resume with: fit(load_config(['resume=" in caller.output
    )
    assert summary("run")["status"] == "interrupted"


def test_a_task_from_a_cell_works_on_one_rank_and_is_explained_on_two(monkeypatch):
    monkeypatch.setattr(
        sys.modules["__main__"], "FromCell", type("FromCell", (kit.Scripted,), {}), raising=False
    )
    assert fit_tiny("one", "task._target_=__main__.FromCell").status == "finished"
    with pytest.raises(Refused, match="Move it to a module"):
        fit_tiny("two", "task._target_=__main__.FromCell", "trainer.gpus=2")


def test_fit_works_outside_the_main_thread():
    thread = threading.Thread(target=fit_tiny, args=("run",))
    thread.start()
    thread.join()
    assert summary("run")["status"] == "finished"


def test_load_run_gives_the_config_the_history_and_the_best_model():
    run = fit_tiny("run")
    assert run == load_run("run")
    points = kit.Points(53, seed=2)
    loss = torch.nn.functional.cross_entropy(run.model(points.points), points.targets)
    assert loss.item() == pytest.approx(run.metrics["test/loss"])
    assert run.config.data.batch_size == 16 and run.history[-1]["step"] == 60
    assert torch.equal(torch.cat([batch[0] for batch in run.batches()]), points.points)


def test_a_call_leaves_the_callers_random_generators_as_they_were():
    before = seeding.host_state()
    run = fit_tiny("run", "trainer.max_steps=2")
    assert run.model and list(run.batches()) and evaluate(run)
    assert seeding.host_state() == before


def test_a_loop_over_a_runs_batches_draws_from_the_callers_generator():
    run = fit_tiny("run", "trainer.max_steps=2")
    torch.manual_seed(5)
    drawn = [torch.rand(()) for _ in run.batches()]
    torch.manual_seed(5)
    assert drawn == [torch.rand(()) for _ in range(4)]


def test_gather_works_in_the_caller_after_a_run_that_accumulated():
    fit_tiny("run", "trainer.max_steps=2", "trainer.accumulate=2")
    assert gather(torch.ones(3)).tolist() == [1, 1, 1]


def test_a_call_leaves_the_callers_garbage_collector_as_it_was(start):
    code = """
import gc, tests
frozen = gc.get_freeze_count()
from instep import fit, load_config
fit(load_config(["debug=fast", "model=mlp"]))
assert gc.isenabled() and gc.get_freeze_count() <= frozen
"""
    start(sys.executable, "-c", code, cold=True).ends()


def test_a_task_can_be_tried_without_a_run():
    task = kit.Scripted(kit.Net())
    assert task.loss(torch.utils.data.default_collate(list(kit.Points(4)))).count == 4


def test_a_mean_refuses_a_total_that_is_not_summed():
    with pytest.raises(ValueError, match="single numbers"):
        Mean(torch.ones(4), 4)


def test_calls_on_nothing_are_refused():
    for call in (load_run, evaluate):
        with pytest.raises(Refused):
            call(".")


def test_every_public_name_exists():
    package = sys.modules["instep"]
    assert all(getattr(package, name) is not None for name in package.__all__)
