import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from instep import Refused, RunFailed, evaluate, fit, load_config, load_run
from instep.runner import config as configs
from instep.runner.cli import preparing
from instep.runner.config import checks
from instep.runner.launch.start import start as launch
from tests.helpers import (
    CONF,
    assert_same_run,
    checkpoint,
    contents,
    fit_tiny,
    largest_gap,
    read_notes,
    samples_by_step,
    summary,
)

pytestmark = pytest.mark.slow


def resume(*overrides):
    return fit(load_config(["resume=run", *overrides], CONF))


@pytest.fixture
def stopped(inject):
    """A run that SIGTERM stopped at step 16."""
    inject(what="terminate", step=16)
    with pytest.raises(KeyboardInterrupt):
        fit_tiny("run")
    return inject()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.lengthy), 3])
def test_a_killed_run_resumes_to_the_same_bits_and_samples(tiny, unbroken, ranks):
    killed = tiny(f"trainer.gpus={ranks}", "data.num_workers=1", fault={"what": "kill", "step": 33})
    killed.ends(-signal.SIGKILL if ranks == 1 else 1)
    assert checkpoint("run")["step"] in (28, 30) and load_run("run").history[-1]["step"] == 32
    saved = checkpoint("run")["step"]
    resumed = samples_by_step(tiny(f"trainer.gpus={ranks}").ends().notes("seen"))
    assert_same_run("run", unbroken(ranks))

    before = {
        step: seen for step, seen in samples_by_step(killed.notes("seen")).items() if step <= saved
    }
    assert min(resumed) == saved + 1
    assert before | resumed == samples_by_step(read_notes(unbroken(1).parent / "notes", "seen"))
    steps = [line["step"] for line in load_run("run").history]
    assert steps == sorted(set(steps))


@pytest.mark.thorough
def test_another_number_of_ranks_keeps_the_state_and_the_order(inject, capfd):
    notes = inject()
    fit_tiny("unbroken", "model.plain=true")
    order = samples_by_step(read_notes(notes, "seen"))
    notes = inject(what="terminate", step=16)
    with pytest.raises(KeyboardInterrupt):
        fit_tiny("run", "model.plain=true")
    assert resume("trainer.gpus=3").summary["world_size"] == 3
    assert "trainer.gpus: 1 -> 3" in capfd.readouterr().err
    assert samples_by_step(read_notes(notes, "seen")) == order
    assert largest_gap(checkpoint("run")["model"], checkpoint("unbroken")["model"]) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.precision=fp16", "optimizer=sgd", "trainer.accumulate=2"],
        ["+early_stop=loss", "schedule=plateau", "schedule.patience=1", "trainer.val_every=3"],
    ],
)
@pytest.mark.lengthy
def test_many_short_launches_make_the_same_run(settings):
    settings = [*settings, "trainer.max_steps=22"]
    fit_tiny("unbroken", *settings)
    launches = 1
    while fit_tiny("run", *settings, "trainer.max_time=0.001s").status == "interrupted":
        launches += 1
    assert launches > 10
    assert_same_run("run", "unbroken")


def test_resuming_at_step_1_000_000_replays_no_data(stopped):
    saved = checkpoint("run") | {"step": 1_000_000}
    torch.save(saved, "edited.pt")
    Path("edited.pt").replace("run/checkpoints/last.pt")
    resume("trainer.max_steps=1000002")
    assert list(samples_by_step(read_notes(stopped, "seen"))) == [1_000_001, 1_000_002]


def test_settings_that_can_apply_are_applied_and_reported(stopped, capsys):
    run = resume(
        "optimizer.lr=0",
        "schedule=constant",
        "trainer.max_steps=70",
        "trainer.log_every=35",
        "+early_stop=loss",
        "early_stop.patience=9",
    )
    reported = capsys.readouterr().err
    for change in (
        "optimizer.lr: 0.02 -> 0",
        "trainer.max_steps: 60 -> 70",
        "early_stop.patience: null -> 9",
    ):
        assert change in reported
    assert run.summary["step"] == 70 and run.config.optimizer.lr == 0
    first, second = (
        checkpoint("run", name)["model"]["0.weight"] for name in ("last.pt", "previous.pt")
    )
    assert torch.equal(first, second)
    assert len(json.loads(Path("run/run.json").read_text())["launches"]) == 2


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.plain=true", "model.plain: false -> true"),
        ("model=mlp", "model._target_: tests.kit.Net -> models.mlp.MLP"),
        ("+data.train.seed=3", "data.train.seed: null -> 3"),
        ("data.batch_size=8", "data.batch_size: 16 -> 8"),
        ("seed=1", "seed: 0 -> 1"),
        ("optimizer=sgd", "optimizer._target_"),
        ("trainer.max_epochs=40", "which replaces trainer.max_epochs"),
        ("optimizer.lr=1,2", "Give one"),
        ("vars.x=1", "vars has no effect"),
        ("run_dir=elsewhere", "stays in its folder"),
    ],
)
def test_settings_that_cannot_apply_are_refused_and_touch_nothing(stopped, override, named):
    before = contents("run")
    with pytest.raises(Refused) as refusal:
        resume(override)
    assert named in str(refusal.value)
    assert contents("run") == before


def test_moved_data_is_accepted_and_other_data_is_not():
    from instep.data import fashion_mnist

    shutil.copytree(fashion_mnist.SAMPLE, "here")
    fit(load_config(["model=mlp", "debug=fast", "data.root=here", "run_dir=run"]))
    Path("here").rename("there")
    assert resume("data.root=there", "trainer.max_steps=6").summary["step"] == 6
    for kind in ("images-idx3", "labels-idx1"):
        shutil.copy(f"there/train-{kind}-ubyte.gz", f"there/t10k-{kind}-ubyte.gz")
    before = contents("run")
    with pytest.raises(Refused, match="The data has changed"):
        resume("trainer.max_steps=8")
    assert contents("run") == before


def test_a_finished_run_trains_nothing_and_says_so(inject, capsys):
    fit_tiny("run")
    before, notes = contents("run"), inject()
    assert fit_tiny("run", "optimizer.lr=0.5").status == "finished"
    printed = capsys.readouterr()
    assert "Nothing to train" in printed.out and "no effect:\n  optimizer.lr" in printed.err
    assert contents("run") == before and not read_notes(notes, "seen")


def test_an_early_stopped_run_goes_on_only_with_more_patience(capsys):
    settings = ["+early_stop=loss", "early_stop.patience=1", "early_stop.min_delta=9"]
    assert fit_tiny("run", *settings).summary["step"] == 20
    assert resume("trainer.max_steps=90").summary["step"] == 20
    assert "Raise early_stop.patience" in capsys.readouterr().out
    assert resume("early_stop.patience=3").summary["step"] == 40
    assert resume("early_stop=null").summary["status"] == "finished"


def test_a_moved_run_resumes_in_its_new_place(stopped):
    fit_tiny("unbroken")
    shutil.copytree("run", "copy")
    shutil.rmtree("run")
    fit(load_config(["resume=copy"], CONF))
    assert_same_run("copy", "unbroken")
    assert not Path("run").exists() and Path("copy", summary("copy")["best"]["path"]).exists()


def test_init_from_takes_the_weights_alone_and_names_what_does_not_fit(capsys):
    common = ["debug=fast", "model=mlp"]
    fit(load_config([*common, "run_dir=source"]))
    run = fit(
        load_config(
            [*common, "run_dir=run", "init_from=source", "model.outputs=12", "optimizer.lr=0"]
        )
    )
    assert "head.weight is [10, 128] in the checkpoint, [12, 128] here" in capsys.readouterr().err
    assert torch.equal(
        run.model.body.weight, checkpoint("source", "best.pt")["model"]["body.weight"]
    )
    assert run.history[0]["step"] == 1
    with pytest.raises(Refused, match=r"no weight in .* fits"):
        fit_tiny("other", "init_from=source")
    assert not Path("other").exists()


def test_a_plain_resume_reports_no_change_and_survives_a_broken_line(stopped, capsys):
    with Path("run/metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n{"step": 2')
    assert [line["step"] for line in resume().history][:5] == [4, 8, 10, 12, 16]
    assert capsys.readouterr().err == ""


def test_a_run_whose_checkpoints_were_deleted_keeps_its_results():
    fit_tiny("run")
    shutil.rmtree("run/checkpoints")
    before = contents("run")
    assert fit_tiny("run").status == "finished"
    with pytest.raises(Refused, match="checkpoints are gone"):
        fit_tiny("run", "trainer.max_steps=70")
    assert contents("run") == before


def test_a_requeued_job_finds_its_folder_after_an_edit_to_conf(monkeypatch):
    def start_job(restarts, *edits):
        monkeypatch.setattr("instep.runner.launch.naming._calls", iter([0]))
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        return fit(load_config(["experiment=tiny", "trainer.max_time=0.001s", *edits], CONF))

    first = start_job(0)
    assert start_job(1, "optimizer.lr=0.5").folder == first.folder != start_job(0).folder


def test_a_newer_format_is_refused(stopped):
    torch.save(checkpoint("run") | {"format": 3}, "run/checkpoints/last.pt")
    before = contents("run")
    for call in (resume, lambda: evaluate("run/checkpoints/last.pt")):
        with pytest.raises(Refused, match="has format 3, but this code knows formats up to 2"):
            call()
    assert contents("run") == before


def test_a_live_runs_folder_is_refused_and_a_dead_ones_is_not(tiny):
    live = tiny(fault={"what": "sleep", "step": 15})
    live.wait_for_note("fault")
    before = contents("run")
    with pytest.raises(Refused, match="in use by a live run"):
        fit_tiny("run")
    assert contents("run") == before
    live.kill()
    assert fit_tiny("run").status == "finished"


def test_a_folder_with_someone_elses_files_is_refused():
    Path("run").mkdir()
    Path("run/config.yaml").write_text("mine")
    with pytest.raises(Refused, match="belongs to no training run"):
        fit_tiny("run")
    assert contents("run") == {Path("config.yaml"): b"mine"}


def test_a_refused_run_takes_its_own_files_away_and_leaves_the_others():
    Path("run/media").mkdir(parents=True)
    Path("run/media/mine.txt").write_text("mine")
    with pytest.raises(Refused, match="does not report"):
        fit_tiny("run", "checkpoint.monitor=val/nope")
    assert contents("run") == {Path("media/mine.txt"): b"mine"}
    assert list(Path("run").iterdir()) == [Path("run/media")]


def test_a_restarted_job_that_finds_no_checkpoint_says_so(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    fit_tiny("run", "trainer.max_steps=1")
    assert "restarted, but finds no checkpoint" in capsys.readouterr().err


def test_a_run_that_failed_before_its_first_save_starts_over_with_any_settings(inject):
    inject(what="raise", step=1)
    with pytest.raises(RunFailed):
        fit_tiny("run")
    inject()
    assert fit_tiny("run", "model.plain=true").status == "finished"
    assert not Path("run/error.txt").exists()


def test_a_launch_inspects_its_folder_once(monkeypatch):
    fit_tiny("run", "trainer.max_steps=4")
    looks, read = [], configs.read
    monkeypatch.setattr(configs, "read", lambda path: looks.append(path) or read(path))
    fit_tiny("run", "trainer.max_steps=8")
    assert looks == [Path("run/config.yaml").absolute()]


def test_a_folder_that_another_run_has_taken_since_the_inspection_is_refused():
    config = checks.checked(load_config(["experiment=tiny", "run_dir=run"], CONF))
    waiting = preparing.request("train", config, "a run that has waited")
    fit_tiny("run", "seed=1")
    before = contents("run")
    with pytest.raises(Refused, match="seed: 1 -> 0"):
        launch(waiting)
    assert contents("run") == before
