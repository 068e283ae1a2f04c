"""Starting real commands, and reading what they leave behind."""

import json
import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors import safe_open

from instep import extras, fit, load_config
from instep.utils import host
from tests import ROOT, warm

CONF = ROOT / "tests" / "conf"
TINY = ("--config-dir", str(CONF), "experiment=tiny")
TRAIN = (sys.executable, str(ROOT / "src" / "train.py"))
EVAL = (sys.executable, str(ROOT / "src" / "eval.py"))
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
LOCAL = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
GPU = "spare" if "SPARE_DEVICE" in os.environ else "cuda" if torch.cuda.is_available() else None
ON_GPU = ("trainer.device=auto", "trainer.gpus=1")
only_on_linux = pytest.mark.skipif(not host.is_linux(), reason="needs Linux")
PATIENCE = 240  # seconds; only a broken run takes that long


def wait_for(condition, seconds=PATIENCE, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {seconds}s.\n{explain()}"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def read_terminal(descriptor):
    """All that a pseudo-terminal shows until its other end closes. Then it closes this end."""
    shown = b""
    with suppress(OSError):
        while chunk := os.read(descriptor, 4096):
            shown += chunk
    os.close(descriptor)
    return shown


def read_notes(folder, name):
    """Each process has a file. The oldest comes first: pids wrap around, so they give no order."""
    paths = sorted(Path(folder).glob(f"{name}.*"), key=lambda path: path.stat().st_mtime_ns)
    texts = (path.read_text() for path in paths)
    return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]


def samples_by_step(notes):
    """Each step's samples, from the last process on each rank that ran it."""
    steps = {}
    for each in sorted(notes, key=lambda each: each["rank"]):
        steps.setdefault(each["step"], []).extend(each["indices"])
    return steps


class Command:
    """A process in a session of its own. A token in its environment marks all that it starts."""

    def __init__(self, words, cwd, fault=None, env=None, cold=False):
        self.token = uuid.uuid4().hex
        self.notes_folder = Path(cwd, f"notes-{self.token[:6]}")
        self.notes_folder.mkdir()
        self.log = self.notes_folder / "output"
        own = {
            "TEST_TOKEN": self.token,
            "NOTES": str(self.notes_folder),
            "FAULT": json.dumps(fault or {}),
        }
        words, environment = [str(word) for word in words], os.environ | own | (env or {})
        with self.log.open("w") as log:
            if not cold and warm.can_run(words, env or {}):
                self.process = warm.Process(words, cwd, environment, self.log)
                return
            self.process = subprocess.Popen(
                words,
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def notes(self, name):
        return read_notes(self.notes_folder, name)

    def wait_for_note(self, name, ranks=1):
        def arrived():
            notes = self.notes(name)
            assert notes or self.process.poll() is None, self.output
            return len({note["rank"] for note in notes}) >= ranks and notes

        return wait_for(arrived, explain=lambda: self.output)

    def ends(self, status=0, within=PATIENCE):
        """Waits for this exit status, and for every process to be gone."""
        wait_for(lambda: self.process.poll() is not None, within, lambda: self.output)
        assert status is None or self.process.returncode == status, self.output
        wait_for(lambda: not self.alive(), 10, lambda: str([p.cmdline() for p in self.alive()]))
        return self

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_TOKEN") == self.token:
                    found.append(process)
        return found

    def kill(self):
        for process in self.alive():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


def experiments(settings):
    """The overrides of each of these experiments, except those that a fork has left out."""
    return {
        name: [f"experiment={name}", *extra]
        for name, extra in settings.items()
        if (ROOT / "conf" / "experiment" / f"{name}.yaml").exists()
    }


def fit_tiny(folder, *overrides):
    return fit(load_config(["experiment=tiny", f"run_dir={folder}", *overrides], CONF))


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def scores_on(split, metrics):
    """Never empty, so that a comparison with it cannot pass on nothing."""
    scores = {name: value for name, value in metrics.items() if name.startswith(f"{split}/")}
    assert scores.keys() >= {f"{split}/loss", f"{split}/samples"}
    return scores


def checkpoint(folder, name="last.pt"):
    saved = torch.load(Path(folder, "checkpoints", name), "cpu", weights_only=True)
    return with_shards(saved, Path(folder, "checkpoints")) if "shards" in saved else saved


def with_shards(saved, checkpoints):
    """Puts them together without the project's reader, by the format in docs/runs.md."""
    listing, pieces = saved["shards"], {}
    for name in sorted(listing["files"]):  # which is the order of the ranks
        with safe_open(checkpoints / listing["folder"] / name, "pt") as file:
            offsets = json.loads(file.metadata()["DCP_SHARDING_INFO"])
            for key, place in offsets.items():
                pieces.setdefault(key, []).append((place["saved_offsets"], file.get_tensor(key)))

    def filled(value):
        if isinstance(value, dict) and "__shards__" in value:
            key = listing["tied"].get(value["__shards__"], value["__shards__"])
            return torch.cat([piece for _, piece in sorted(pieces[key], key=lambda p: p[0])])
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        return type(value)(map(filled, value)) if isinstance(value, list | tuple) else value

    return filled(saved)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def assert_same_run(folder, reference):
    """Bit for bit: weights, optimizer, loss scale, the logged values and every decision."""
    ours, theirs = checkpoint(folder), checkpoint(reference)
    for key in ("model", "task"):
        assert_same_bits(ours[key], theirs[key])
    for phase, other in zip(ours["phases"], theirs["phases"], strict=True):
        assert_same_bits(phase["optimizer"], other["optimizer"])
        if "running" in other:  # the first release did not store it
            assert_same_bits(phase["running"], other["running"])
        assert phase["scaler"] == other["scaler"]
    for key in ("step", "kept", "validations"):
        assert ours[key] == theirs[key]
    for key in ("status", "best", "metrics"):
        assert summary(folder)[key] == summary(reference)[key]
    assert Path(folder, "metrics.jsonl").read_text() == Path(reference, "metrics.jsonl").read_text()


def assert_same_bits(one, other):
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        one, other = list(one.values()), [other[key] for key in one]
    if isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_same_bits(*pair)
    elif torch.is_tensor(one):
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    else:
        assert one == other


def largest_gap(weights, others):
    pairs = zip(weights.values(), others.values(), strict=True)
    return max((a.cpu().double() - b.cpu().double()).abs().max().item() for a, b in pairs)


def behind_a_mount(command):
    if subprocess.run(["sh", "-c", "unshare --mount true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    return ["unshare", "--mount", "sh", "-c", f'{command} && exec "$@"', "sh"]


def needs(*names):
    """A mark for a test that uses these extras, outside their own folders."""
    return pytest.mark.skipif(not set(names) <= set(extras.present()), reason=f"needs {names}")


def can_use(overrides):
    """False if one of them needs an extra that this project has left out."""
    return usable(*overrides) == list(overrides)


def usable(*overrides):
    def extra_of(override):
        key = extras.KEYS.get(override.partition("=")[0])
        return key.extra if key else extras.OPTIONS.get(override)

    return [each for each in overrides if extra_of(each) in (None, *extras.present())]


def narrow_if_made_up(config):
    """The made-up GPU computes bf16 on the CPU, which is slow. A real one gets the whole model."""
    narrow = {"CNN": {"width": 4, "hidden": 16}, "GPT": {"width": 16, "layers": 1}}
    if GPU == "spare":
        config.model.update(narrow.get(config.model._target_.rpartition(".")[2], {}))
    return config
