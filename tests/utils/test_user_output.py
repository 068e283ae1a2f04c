"""What the user's code prints, logs, and sends to W&B."""

import inspect
import logging
import os
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from instep import evaluate
from tests import curve, kit
from tests.curve import Regress, train
from tests.helpers import CONF, TRAIN
from tests.utils.test_logging import KEY, offline_records, values

pytestmark = [pytest.mark.thorough, pytest.mark.slow]

log = logging.getLogger(__name__)


class Talks(Regress):
    def __init__(self, model):
        super().__init__(model)
        print("built on", kit.rank())

    def after_step(self):
        if self.steps_done == 2:
            log.info("logged on %d", kit.rank())
            log.debug("too detailed")
            logging.getLogger("matplotlib.font_manager").info("too detailed")
            print("begun\rhalfway", end="", file=sys.stderr)
            print(f"\r100% WANDB_API_KEY={KEY}", file=sys.stderr)

    def score(self, rows):
        sys.stdout.writelines(["sco", "red\n"])
        return {}


def command(*extra, **parts):
    return [*TRAIN, "--config-dir", CONF, *curve.overrides(*extra, **parts), "run_dir=run"]


def test_every_ranks_lines_reach_the_terminal_and_the_log_once(start):
    shown = start(*command("trainer.gpus=2", task=Talks)).ends().output
    lines = Path("run/log.txt").read_text().splitlines()
    for rank, origin in enumerate(["", "[rank 1] "]):
        for text in (f"built on {rank}", f"INFO {__name__}: logged on {rank}"):
            assert shown.count(text) == lines.count(origin + text) == 1
        assert f"{origin}100% WANDB_API_KEY=REDACTED" in lines
    assert lines.count("scored") == 2 and len([line for line in lines if "Finished" in line]) == 1
    assert "too detailed" not in shown and not any("halfway" in line for line in lines)


class TakesTurns(Regress):
    def __init__(self, model):
        super().__init__(model)
        for piece in ("rank", f" {kit.rank()}", " has WANDB_API_KEY=", KEY, "\n"):
            sys.stdout.write(piece)
            dist.barrier()
        print(f"[{kit.rank()} asks]", end="", flush=True)
        dist.barrier()
        assert f"[{kit.rank()} asks]" in Path(os.environ["NOTES"], "output").read_text()

    def score(self, rows):
        print("[no end]", end="", file=sys.stderr)
        return {}


def test_the_pieces_of_a_line_reach_the_terminal_together(start):
    words = command("trainer.gpus=2", "trainer.val_every=8", task=TakesTurns)
    shown = start(*words, env={"PYTHONUNBUFFERED": "1"}, cold=True).ends().output
    for rank in range(2):
        assert f"rank {rank} has WANDB_API_KEY=REDACTED\n" in shown
    assert shown.count("[no end]") == 1


def test_a_callers_own_logging_is_used_and_left_as_it_was(capsys):
    root, handler, streams = logging.getLogger(), logging.StreamHandler(), (sys.stdout, sys.stderr)
    handler.setFormatter(logging.Formatter("mine: %(message)s"))
    root.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        before = root.level, list(root.handlers)
        train(task=Talks)
        assert (root.level, root.handlers) == before and handler.stream is sys.stderr
    finally:
        root.removeHandler(handler)
        log.setLevel(logging.NOTSET)
    assert (sys.stdout, sys.stderr) == streams
    for text in (capsys.readouterr().err, Path("run/log.txt").read_text()):
        assert text.count("logged on 0") == text.count("mine: logged on 0") == 1


def test_a_resume_and_an_evaluation_log_what_is_said_before_their_folder_is_open():
    train("trainer.max_steps=4", task=Talks)
    done = evaluate(train(task=Talks))
    assert Path("run/log.txt").read_text().count("built on 0") == 2
    assert (done.folder / "log.txt").read_text() == "built on 0\nscored\n"


class CallsWandb(Regress):
    def __init__(self, model):
        import wandb

        super().__init__(model)
        wandb.watch(model, log="all", log_freq=2)
        wandb.config.update({"own": 7})
        self.evaluated = []  # so that the first task is thrown away after its trial

    def after_step(self):
        import wandb

        wandb.log({"mine": 10 * int(self.steps_done) + kit.rank()}, step=int(self.steps_done))

    def evaluate(self, batch):
        import wandb

        self.evaluated.append(None)
        wandb.log({"evaluated": int(self.steps_done)})
        return super().evaluate(batch)


def test_wandb_calls_reach_the_run_from_rank_0_alone(start):
    start(*command("trainer.gpus=2", "logger=wandb", task=CallsWandb)).ends()
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    records = list(offline_records(file))
    lines = [values(record.history.item) for record in records if record.HasField("history")]
    mine = [(line["step"], line["mine"]) for line in lines if "mine" in line]
    assert mine == [(step, 10 * step) for step in range(1, 9)]
    assert {line["evaluated"] for line in lines if "evaluated" in line} == {4, 8}
    keys = {key for line in lines for key in line}
    assert {"gradients/0.weight._type", "parameters/0.weight._type", "val/loss"} <= keys
    assert any(values(record.config.update).get("own") == 7 for record in records)
    assert not Path("wandb").exists()


class SetsUpLogging(Regress):
    def __init__(self, model):
        super().__init__(model)
        logging.basicConfig(filename="own.log", level=logging.DEBUG)
        log.debug("in detail")

    def score(self, rows):
        import wandb  # for the first time in this process

        wandb.log({"ignored": 1})
        return {}


def test_a_task_may_set_up_logging_and_import_wandb_late_with_no_logger(start):
    Path("late.py").write_text(
        "import logging\nfrom tests.curve import Regress\nlog = logging.getLogger()\n"
        + inspect.getsource(SetsUpLogging)
    )
    start(*command("task._target_=late.SetsUpLogging")).ends()
    assert "in detail" in Path("own.log").read_text()


def test_with_another_logger_they_do_nothing_and_wandb_is_left_as_it_was():
    import wandb

    before = wandb.log
    assert train(task=CallsWandb).status == "finished"
    assert wandb.log is before and wandb.run is None and not list(Path().rglob("wandb"))
