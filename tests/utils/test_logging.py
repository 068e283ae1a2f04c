"""The real wandb client, offline and against a stand-in server, and a user's logger."""

import json
import signal
import struct
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instep import (
    Histogram,
    Image,
    Logger,
    Refused,
    RunFailed,
    Sum,
    Table,
    Text,
    evaluate,
    fit,
    load_config,
    load_run,
)
from tests import kit
from tests.helpers import CONF, assert_same_run, contents, fit_tiny, read_notes, summary, wait_for
from tests.utils.wandb_server import Server

KEY = "0123456789abcdef" * 2 + "01234567"
SPREAD = [1, 2, *[0] * 61, 1]
DAWDLE = {"what": "dawdle", "step": 15}


class Showing(kit.Scripted):
    def score(self, rows):
        table = Table(["name", "count"], [["=1+1", -2]])
        return {
            "picture": Image(torch.rand(1, 4, 6)),
            "words": Text("<b>*plain*</b>"),
            "table": table,
            "spread": Histogram(torch.tensor([0, 1, 1, 64, torch.nan])),
        }


class Sampling(kit.Scripted):
    """Names its pictures as the count of samples and the loss are named."""

    def score(self, rows):
        return dict.fromkeys(["samples", "loss"], Image(torch.tensor([[[0, 1, 200]]]).byte()))


class CountingOwnSamples(kit.Scripted):
    def evaluate(self, batch):
        return super().evaluate(batch) | {"samples": Sum(0)}


def test_a_picture_may_have_any_name_and_takes_no_number_away():
    run = fit_tiny("run", f"task._target_={__name__}.Sampling")
    lines = [line for line in run.history if "val/loss" in line]
    assert lines and not any("val/samples" in line for line in lines)
    for name in ("samples", "loss"):
        picture = PIL.Image.open(f"run/media/val_{name}_{lines[0]['step']:08d}.png")
        assert [picture.getpixel((x, 0))[0] for x in range(3)] == [0, 1, 200]


def test_a_tasks_own_value_for_samples_is_kept():
    run = fit_tiny("run", f"task._target_={__name__}.CountingOwnSamples")
    assert {line["val/samples"] for line in run.history if "val/loss" in line} == {0}


@pytest.mark.parametrize("shape", [(5, 3, 8, 8), (8, 8, 3)])
def test_a_picture_of_another_shape_is_named_where_it_is_made(shape):
    with pytest.raises(ValueError, match="channels, height, width"):
        Image(torch.zeros(shape))


def test_a_picture_from_minus_one_to_one_gets_a_warning():
    with pytest.warns(UserWarning, match="outside 0 to 1"):
        Image(torch.linspace(-1, 1, 4).view(1, 2, 2))


def offline_records(path):
    """A .wandb file holds records in blocks of 32 KiB, each piece behind a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 32768) < 7:
            place += left
        _, length, kind = struct.unpack_from("<IHB", content, place)
        pieces, place = pieces + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def as_logged(lines):
    return [
        {k: v for k, v in line.items() if not k.startswith("_")}
        for line in lines
        if "train/loss" in line
    ]


@pytest.mark.thorough
def test_without_a_key_two_ranks_record_one_offline_run(tiny):
    output = (
        tiny("trainer.gpus=2", "logger=wandb", f"task._target_={__name__}.Showing").ends().output
    )
    assert output.count("wandb sync") == 1
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    records = list(offline_records(file))
    history = [values(record.history.item) for record in records if record.HasField("history")]
    assert as_logged(history) == load_run("run").history
    assert {"val/picture._type", "val/words._type", "val/table._type"} <= {
        key for line in history for key in line
    }
    spread = next(line for line in history if "val/spread._type" in line)
    assert spread["val/spread._type"] == "histogram" and spread["val/spread.bins"][-1] == 64
    assert spread["val/spread.values"] == SPREAD
    config = {k: v for record in records for k, v in values(record.config.update).items()}
    assert config["optimizer"]["lr"] == 0.02 and config["trainer"]["gpus"] == 2
    final = {k: v for record in records for k, v in values(record.summary.update).items()}
    assert final["test/loss"] == summary("run")["metrics"]["test/loss"]
    assert (
        "&lt;b&gt;" in next(Path("run/wandb").glob("offline*/files/media/html/val/*")).read_text()
    )


@pytest.fixture
def server(monkeypatch):
    server = Server()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    yield server
    server.vanish()


@pytest.mark.thorough
def test_online_a_resume_keeps_the_id_and_drops_no_point(tiny, server):
    labels = ["logger.project=mine", "logger.entity=lab", "logger.tags=[a,b]", "logger.group=g"]
    settings = [
        "trainer.gpus=2",
        "logger=wandb",
        *labels,
        "logger.upload_best=true",
        "checkpoint.every=null",
    ]
    first = tiny(*settings, fault={"what": "raise", "step": 29}).ends(1)
    run_id = json.loads(Path("run/run.json").read_text())["id"]
    before = as_logged(server.lines(run_id))
    second = tiny(*settings).ends()
    assert "Resuming at step 20" in second.output and before[-1]["step"] == 28

    assert list(server.runs) == [run_id]
    replayed = [line for line in load_run("run").history if line["step"] > 20]
    assert as_logged(server.lines(run_id)) == before + replayed
    assert server.runs[run_id].items() >= {"groupName": "g", "tags": ["a", "b"]}.items()
    assert [artifact["artifactCollectionName"] for artifact in server.artifacts] == [
        f"best-{run_id}"
    ]
    assert not any(KEY.encode() in content for content in contents("run").values())
    assert KEY not in first.output + second.output and "W&B: http://127.0.0.1" in second.output


def test_syncing_an_offline_run_that_was_resumed_keeps_every_step(tiny, start, server):
    offline = {"WANDB_MODE": "offline", "WANDB_PROJECT": "from-the-shell"}
    for steps in (6, 10):
        settings = ["logger=wandb", "trainer.log_every=1", f"trainer.max_steps={steps}"]
        done = tiny(*settings, env=offline).ends()
        assert done.output.count("wandb") == 2, "only our own line, on how to sync"
    start("sh", "-c", done.output.partition("Upload later with: ")[2].splitlines()[0]).ends()
    (run_id,) = server.runs
    assert [line["step"] for line in as_logged(server.lines(run_id))] == list(range(1, 11))
    records = offline_records(next(Path("run/wandb").glob("offline*/*.wandb")))
    assert {record.run.project for record in records if record.HasField("run")} == {
        "from-the-shell"
    }


@pytest.mark.parametrize(
    ("label", "named"),
    [("project=lab/mine", "logger.entity"), (f"tags=[{'x' * 65}]", "at most 64 characters")],
)
def test_a_label_that_wandb_would_reject_is_refused_before_launch(label, named):
    with pytest.raises(Refused, match=named):
        fit_tiny("run", "logger=wandb", f"logger.{label}")
    assert not Path("run").exists()


def test_an_unreachable_server_gives_one_warning_and_an_offline_run(tiny, server, unbroken):
    server.vanish()
    output = tiny("logger=wandb", env={"WANDB_INIT_TIMEOUT": "2"}).ends().output
    assert output.count("W&B") == 1 and "cannot be reached" in output
    assert list(Path("run/wandb").glob("offline-run-*"))
    assert_same_run("run", unbroken(1))


@pytest.mark.parametrize("victim", [pytest.param("server", marks=pytest.mark.lengthy), "client"])
def test_training_goes_on_when_wandb_dies(tiny, server, unbroken, victim):
    run = tiny("logger=wandb", fault=DAWDLE)
    run.wait_for_note("dawdling")
    if victim == "server":
        server.vanish()
    else:
        core = next(process for process in run.alive() if process.name() == "wandb-core")
        core.kill()
        wait_for(lambda: core not in run.alive())
    (run.notes_folder / "hurry").touch()
    assert run.ends().output.count("Training goes on") == 1 and "Traceback" not in run.output
    assert_same_run("run", unbroken(1))


def test_a_stopped_run_shows_as_preempted_or_killed_and_never_as_finished(tiny, server):
    ends = {}
    for name in ("SIGTERM", "SIGINT"):
        run = tiny("logger=wandb", f"run_dir={name}", fault=DAWDLE)
        run.wait_for_note("dawdling")
        run.process.send_signal(signal.Signals[name])
        run.ends(128 + signal.Signals[name])
        ends[name] = server.ends[json.loads(Path(name, "run.json").read_text())["id"]]
    assert ends == {"SIGTERM": {"preempting": True, "exitcode": 1}, "SIGINT": {"exitcode": 255}}


class Mixes(kit.Scripted):
    def score(self, rows):
        cells = [[1, torch.tensor(0.5)], ["none", None], [Path("a"), [1, 2]]]
        return {"table": Table(["name", 2], cells)}


def test_a_table_with_mixed_columns_is_logged_and_staged_in_the_runs_folder(tiny, tmp_path):
    outside = {"WANDB_DATA_DIR": str(tmp_path / "home"), "WANDB_MODE": "offline"}
    done = tiny("logger=wandb", f"task._target_={__name__}.Mixes", env=outside).ends()
    assert "failed" not in done.output and "does not take" not in done.output
    records = list(offline_records(next(Path("run/wandb").glob("offline-run-*/*.wandb"))))
    history = [values(record.history.item) for record in records if record.HasField("history")]
    assert as_logged(history) == load_run("run").history
    staged = [entry.local_path for each in records for entry in each.artifact.manifest.contents]
    assert staged and all(Path(path).is_relative_to(tmp_path / "run") for path in staged)
    assert not contents(tmp_path / "home")


def test_under_an_agent_a_run_takes_its_id_and_keeps_it_when_the_agent_gives_another(tiny, server):
    for steps, chosen in ((4, "first"), (8, "second")):
        agent = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": chosen}
        tiny("logger=wandb", f"trainer.max_steps={steps}", env=agent).ends()
    assert list(server.runs) == ["first"] and server.runs["first"]["sweep"] == "sweep"
    assert [line["step"] for line in as_logged(server.lines("first"))] == [4, 8]


@given(st.lists(st.integers(-500, 500) | st.just(torch.inf), min_size=1))
def test_a_histogram_counts_what_numpy_counts(numbers):
    histogram, finite = Histogram(torch.tensor(numbers)), [n for n in numbers if n != torch.inf]
    assert histogram.counts == np.histogram(finite, histogram.edges)[0].tolist()
    assert sum(histogram.counts) == len(finite)


# ---- A logger of one's own


class Noting(Logger):
    def __init__(self, run_dir, run_id, config, fails_at=None):
        self.fails_at = fails_at
        kit.note("opened", folder=run_dir.name, id=run_id, lr=config["optimizer"]["lr"])

    def log(self, step, values):
        if step == self.fails_at:
            raise ConnectionError("the tracker is down")
        numbers = {k: v for k, v in values.items() if isinstance(v, int | float)}
        kit.note("logged", step=step, numbers=numbers, media=sorted(values.keys() - numbers))

    def close(self, summary):
        kit.note("closed", status=summary["status"], metrics=summary["metrics"])


OWN = f"+logger._target_={__name__}.Noting"


def test_rank_0_alone_builds_a_users_logger_and_gives_it_everything(tiny):
    done = tiny("trainer.gpus=2", OWN, f"task._target_={__name__}.Showing").ends()
    (opened,), (closed,), run = done.notes("opened"), done.notes("closed"), load_run("run")
    run_id = json.loads(Path("run/run.json").read_text())["id"]
    assert [opened[key] for key in ("rank", "folder", "id", "lr")] == [0, "run", run_id, 0.02]
    logged = done.notes("logged")
    assert [{"step": n["step"], **n["numbers"]} for n in logged if n["numbers"]] == run.history
    assert {"val/picture", "val/spread", "test/table"} <= {m for n in logged for m in n["media"]}
    assert (closed["status"], closed["metrics"]) == ("finished", run.metrics)
    assert not Path("run/wandb").exists()


@pytest.mark.slow
def test_a_users_logger_is_closed_after_a_failure_and_keeps_its_id_on_resume(inject, monkeypatch):
    first = inject(what="raise", step=15)
    with pytest.raises(RunFailed):
        fit_tiny("run", OWN)
    second = inject()
    run = fit(load_config(["resume=run"], CONF))
    assert [read_notes(n, "closed")[0]["status"] for n in (first, second)] == ["failed", "finished"]
    assert read_notes(first, "opened")[0]["id"] == read_notes(second, "opened")[0]["id"]
    monkeypatch.delattr(f"{__name__}.Noting")
    assert evaluate(run).metrics["test/loss"] == run.metrics["test/loss"]


@pytest.mark.slow
def test_training_goes_on_when_a_users_logger_raises(unbroken, capsys):
    fit_tiny("run", OWN, "+logger.fails_at=8")
    warning = capsys.readouterr().err
    assert warning.count("the tracker is down). Training goes on") == 1 and "in log" in warning
    assert_same_run("run", unbroken(1))


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["logger.kind=mlflow"], "logger._target_"),
        (["logger=wandb", OWN], "a run has only one"),
        ([OWN, "+logger.fail_at=1"], "Did you mean logger.fails_at?"),
        (["+logger._target_=torch.nn.ReLU"], "must give a Logger, not a ReLU"),
    ],
)
def test_a_bad_logger_is_refused_and_leaves_nothing(overrides, named):
    with pytest.raises(Refused) as refusal:
        fit_tiny("run", *overrides)
    assert named in str(refusal.value) and not Path("run").exists()
