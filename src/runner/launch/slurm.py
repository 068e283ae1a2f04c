"""Submits runs to SLURM, from a snapshot of the code that later edits cannot reach."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...utils import files, signals
from ...utils.errors import Refused
from ...utils.logging.console import say, short
from ...utils.project import ROOT
from ...utils.rules import seconds
from .. import build
from ..config import Config
from ..jobs.request import Request
from . import placement, snapshot

WARNING_SECONDS = 120  # before the time limit, to save in
JOB_RECORD = "slurm-job.txt"
ASKS_FOR_GPUS = re.compile(r"^--gpus(-per-task)?(=|$)|^-G|(^|[=,])(gres[:/])?gpu[:=]")
AS_FLAGS = {"SBATCH_GRES": "--gres", "SBATCH_GPUS_PER_TASK": "--gpus-per-task"}
OF_A_JOB = re.compile(r"SLURM_(ARRAY|CPU|GPU|MEM|NPROCS|NTASKS|PTY|RESTART|STEP|TRES)")


def submit(request: Request) -> str:
    if request.kind == "eval":
        raise Refused("launcher=slurm submits training. Start this command with srun instead.")
    folder = Path(request.config["run_dir"])
    submit_all([request], folder, array=None)
    return str(folder)


def submit_all(requests: Sequence[Request], folder: Path, *, array: str | None) -> None:
    """Queues one run, or several as one job array. `array` is the value of sbatch's --array."""
    config = requests[0].config
    if shutil.which("sbatch") is None:
        raise Refused(
            "launcher=slurm needs sbatch, which is not on the PATH. Submit from a login node."
        )
    if len({tuple(_options(request.config)) for request in requests}) > 1:
        raise Refused(
            "A job array has one shape. Do not sweep trainer.gpus, trainer.nodes or launcher."
        )
    _check_not_queued(folder)
    for request in requests:
        placement.check_importable(request.config)
    trains = requests[0].kind == "train"
    # An array's runs have been tried one by one.
    if config["launcher"]["rehearse"] and trains and not array:
        with signals.interruptible():
            build.rehearse(config)

    copies = snapshot.plan(requests)
    remove_folder = files.make_folder(folder)
    code = snapshot.take(copies, folder)
    secrets = snapshot.queue(requests, code / "requests.json")
    log = "slurm-%a.log" if array else "slurm.log"
    command = [
        *("sbatch", "--parsable", f"--job-name={folder.name}", f"--chdir={Path.cwd()}"),
        f"--output={str(folder).replace('%', '%%')}/{log}",
        *([f"--array={array}"] if array else []),
        *_options(config),
    ]
    # From inside another job, its variables would pass for the new job's own.
    environment = {k: v for k, v in os.environ.items() if not OF_A_JOB.match(k)}
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as script:  # SLURM takes a copy
        print(_job_script(code, secrets), end="", file=script, flush=True)
        command += [script.name, "--submitted", str(code / "requests.json")]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        shutil.rmtree(code)
        remove_folder()
        raise Refused(f"{done.stderr.strip()}\nThe options were: {shlex.join(_options(config))}")
    job = done.stdout.strip().splitlines()[-1].partition(";")[0]
    (folder / JOB_RECORD).write_text(job)
    say(f"Submitted job {job}" + (f", an array of {len(requests)} trials." if array else "."))
    say(f"  log  {short(folder / log.replace('%a', '*'))}")


def _job_script(code: Path, secrets: dict[str, str]) -> str:
    """multinode.sh, with our variables written into it: SBATCH_EXPORT=NONE would drop them."""
    lines = (ROOT / "slurm" / "multinode.sh").read_text("utf-8").splitlines(keepends=True)
    lines = [line for line in lines if not line.startswith("#SBATCH --gpus-per-node")]
    first_command = next(n for n, line in enumerate(lines) if line.strip()[:1] not in ("", "#"))
    variables = secrets | {"INSTEP_PROJECT": str(code)}
    variables["INSTEP_PYTHON"] = sys.executable
    assignments = shlex.join(f"{name}={value}" for name, value in variables.items())
    lines.insert(first_command, f"export {assignments}\n")
    return "".join(lines)


def _options(config: Config) -> list[str]:
    trainer, launcher = config["trainer"], config["launcher"]
    limit, ranks = seconds(launcher["time"]), trainer["gpus"]
    gpus = f"{launcher['gpu_type']}:{ranks}" if launcher["gpu_type"] else ranks
    options = {
        "nodes": trainer["nodes"],
        "ntasks-per-node": ranks,
        "gpus-per-node": None if trainer["device"] == "cpu" else gpus,
        "cpus-per-task": launcher["cpus_per_gpu"],
        "mincpus": ranks * launcher["cpus_per_gpu"],
        "time": math.ceil(limit / 60),
        "signal": f"B:USR1@{int(min(WARNING_SECONDS, limit / 4))}",
        **{key: launcher[key] for key in ("partition", "account", "qos", "constraint", "mem")},
    }
    # A site may have exported its way to ask. SLURM rejects a second one.
    env = os.environ
    exported = [f"{flag}={env[name]}" for name, flag in AS_FLAGS.items() if name in env]
    if any(map(ASKS_FOR_GPUS.search, [*exported, *launcher["options"]])):
        del options["gpus-per-node"]
    named = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return named + launcher["options"]


def _check_not_queued(folder: Path) -> None:
    if (folder / JOB_RECORD).exists():
        job = (folder / JOB_RECORD).read_text()
        command = ["squeue", "--noheader", f"--jobs={job}", "--format=%j"]
        names = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        if folder.name in names.splitlines():
            raise Refused(
                f"Job {job} is already queued or running for {folder}. First: scancel {job}"
            )
