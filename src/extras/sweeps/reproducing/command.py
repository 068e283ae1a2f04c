"""What scripts/reproduce.py does with its arguments."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from omegaconf import OmegaConf

from ....engine.checkpoints import step_file
from ....engine.weights import short_hash
from ....kept_code import Archive
from ....runner import config as configs
from ....runner.config import Config, masks, trust
from ....runner.config.composing import Composer
from ....runner.launch import naming
from ....runner.report.run import load_run
from ....utils import checkpoint_file, metrics_file, signals
from ....utils.errors import Refused, first_few
from ....utils.logging.console import say, short, warn
from ....utils.project import PACKAGE
from ....utils.run_folder import LAST, RunFolder
from ..comparing import differences
from ..comparing.runs import Stored
from . import old_code
from .parts import Part, parts_of

# A callback that ends a part early. Fewer trainer.max_steps would change the schedule.
STOPPER = f"""\
import signal
from {PACKAGE} import Callback

class Stop(Callback):
    def on_step(self, task, step):
        signal.raise_signal(signal.SIGUSR1)
"""
STOPPED = 128 + signal.SIGUSR1


def reproduce(path: Path, steps: int | None, is_trusted: bool, out: Path | None) -> bool:
    """Whether the run comes out the same."""
    run = _stored(load_run(path).folder)
    last_step = _last_step(run, steps)
    parts = parts_of(run, last_step)
    if not parts:
        raise Refused(f"{path} has not trained a step of its own up to step {last_step}.")
    branch_point = run.folder.read_record().get("branched_from") if parts[0].start else None
    if parts[0].start and not (branch_point and Path(branch_point).is_file()):
        raise Refused(f"{path} has branched from {branch_point}, which is gone.")
    parts = [replace(part, config=_with_secrets(part.config)) for part in parts]
    if not is_trusted:
        _check_trust(run, parts)
    out = (out or naming.new_folder("_reproduced")).resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise Refused(f"{out} is not empty. Name a new folder in --out.")

    # Each later part is a branch from the one before. The last is the run in `out` itself.
    for number, part in enumerate(parts, 1):
        is_last = number == len(parts)
        folder = RunFolder(out if is_last else out / f"part-{number}")
        stops = not (is_last and run.is_done and last_step == run.summary["step"])
        say(f"=== Steps {part.start + 1} to {part.end}{', and then a stop' if stops else ''}")
        config = part.config | {"run_dir": str(folder.path), "resume": branch_point}
        _train(part, config, stops, is_trusted)
        reached = folder.checkpoints / step_file(part.end)
        if not reached.exists():  # it has stopped early, say, and so is not the same
            break
        branch_point = str(reached)
    return _verdict(run, _stored(folder.path), last_step)


def _stored(path: Path) -> Stored:
    return Stored(RunFolder(path), short(path), "", {})


def _last_step(run: Stored, steps: int | None) -> int:
    """The step up to which there is something to compare."""
    if not run.launches:
        raise Refused(f"{run.name} is not a training run: it has no run.json.")
    if run.folder.is_live():
        raise run.folder.in_use()
    trained = run.summary.get("step", 0)
    if steps is None or steps >= trained:
        if _hash_at(run, trained) is None:
            raise Refused(
                f"{run.name} has no hash to compare. To compare its metrics, add --steps."
            )
        return trained
    first = next((line["step"] for line in metrics_file.read(run.folder.metrics)), trained)
    if steps < first:
        raise Refused(f"{run.name} logged nothing before step {first}. Use --steps {first}.")
    return steps


def _hash_at(run: Stored, step: int) -> str | None:
    if run.summary.get("step") == step and run.summary.get("weights_hash"):
        return run.summary["weights_hash"]
    for name in (step_file(step), LAST):
        with suppress(OSError, Refused):
            saved = checkpoint_file.read(run.folder.checkpoints / name)
            if saved["step"] == step:
                return short_hash(saved)
    return None


def _with_secrets(config: Config) -> Config:
    config = masks.revealed(config, lambda: configs.resolve(Composer().compose([])))
    masks.refuse_masks(config)
    return config


def _check_trust(run: Stored, parts: list[Part]) -> None:
    Composer().make_modules_importable()
    for part in parts:
        files = old_code.contents(Archive(part.archive))
        unknown = old_code.unknown_files(files)
        try:
            trust.check(part.config, run.folder.path)  # before anything that it names is imported
        except Refused as error:
            reason = str(error).rpartition("\n")[0]
            raise Refused(f"{reason}\nIf you trust that run, add --trust.") from None
        if unknown := unknown or old_code.unknown_targets(part.config, files):
            raise Refused(
                f"{run.name} would run code that is not in this checkout's history:"
                f"{first_few(unknown)}\nIf you trust that run, add --trust."
            )


def _train(part: Part, config: Config, stops: bool, is_trusted: bool) -> None:
    if stops:
        stopper = {"_target_": "stop_the_replay.Stop", "every": part.end + 1}
        config["callbacks"] = config["callbacks"] | {"stop_the_replay": stopper}
        config["checkpoint"] = config["checkpoint"] | {"keep_every": part.end}
    environment = os.environ | ({"OMP_NUM_THREADS": str(part.threads)} if part.threads else {})
    with tempfile.TemporaryDirectory() as code:  # no one else may read it: it can hold secrets
        old_code.unpack(Archive(part.archive), Path(code), is_trusted)
        Path(code, "modules").mkdir(exist_ok=True)
        Path(code, "modules", "stop_the_replay.py").write_text(STOPPER)
        command = [sys.executable, "-P", str(Path(__file__).with_name("replay.py")), code]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as replay:
            assert replay.stdin
            with replay.stdin:
                pickle.dump(OmegaConf.to_container(configs.as_node(config)), replay.stdin)
            while replay.poll() is None:
                if signals.stop.number:
                    replay.terminate()
                with suppress(subprocess.TimeoutExpired):
                    replay.wait(0.2)
    signals.raise_if_stopped()
    if replay.returncode not in (0, STOPPED) and not RunFolder(config["run_dir"]).metrics.exists():
        raise Refused("The run's code could not be started, for the reason above.")


def _verdict(run: Stored, again: Stored, step: int) -> bool:
    theirs, ours = _hash_at(run, step), _hash_at(again, step)
    parting = differences.where_metrics_part(run, again, until=step)
    is_same = ours is not None and (ours == theirs if theirs else not parting)
    say(f"\nThe new run is in {again.name}")
    if is_same:
        proof = f"the weights have the hash {ours}" if theirs else "every logged value is equal"
        say(f"The same up to step {step}: {proof}.")
        if parting and parting != differences.NOTHING_SHARED:
            warn(differences.section("But what was logged differs", parting))
        return True
    outcome = f"its hash is {ours}, and was {theirs}" if ours else "it did not get that far"
    say(f"NOT the same at step {step}{f': {outcome}' if theirs or not ours else ''}.\n")
    say(differences.section("Metrics", parting))
    causes = differences.environment(run, again), differences.data(run, again)
    for title, lines in zip(("Versions, hardware and threads", "Data"), causes, strict=True):
        say(differences.section(title, lines))
    on_gpus = any("(CPU" not in launch["ranks"] for launch in run.launches)
    if on_gpus and not run.settings["trainer.deterministic"]:
        say("On a GPU, only a run with trainer.deterministic=true can be repeated bit for bit.")
    elif not any(causes):
        say("So look for a file that the code reads, the clock, or a random generator of its own.")
    return False
