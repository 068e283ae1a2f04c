"""One W&B run for the whole job, with the same id after every resume."""

import html
import os
import shlex
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import first_line
from ..run_folder import DONE
from . import wandb_calls
from .console import say, short, warn
from .logger import BuiltInLogger, Numbers, speed_as_metrics
from .media import Histogram, Image, Media, Text

CONNECT_SECONDS = 20
FINISH_SECONDS = 20
UPLOAD_SECONDS = 600
STAGING = "WANDB_DATA_DIR"
KILLED = 255  # the exit code that W&B shows so


class Wandb(BuiltInLogger):
    def __init__(self, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        self.folder, self.options = folder, config["logger"]
        self.waiting: list[dict[str, Any]] = []
        self.undo = ExitStack()
        self.run = wandb_calls.open_and_deliver(lambda: self._open(run_id, config))

    def _open(self, run_id: str, config: dict[str, Any]) -> Any:
        import wandb

        mode = self.options["mode"] or os.environ.get("WANDB_MODE") or "online"
        why = "W&B is offline"
        self._stage_in_the_run_folder()
        wandb.setup(wandb.Settings(silent=True))
        if mode == "online":
            try:
                if not wandb.login(prompt=False, verify=False):
                    mode, why = "offline", "W&B has no API key, so it logs offline"
                else:
                    run = self._start(run_id, config, mode)
                    say(f"W&B: {run.url}")
            except (wandb.Error, TimeoutError) as error:
                wandb.teardown()
                cause = first_line(error)[:120]
                mode, why = "offline", f"W&B cannot be reached ({cause}), so it logs offline"
        if mode != "online":
            run = self._start(run_id, config, mode)
        if mode == "offline":
            runs = shlex.quote(short(self.folder / "wandb"))
            warn(f"{why}. Upload later with: wandb sync {runs}/offline-run-*")
        return run

    def _stage_in_the_run_folder(self) -> None:
        """A table waits as a file until it is uploaded. By default that lies in the home folder."""
        if (usual := os.environ.get(STAGING)) is None:
            self.undo.callback(os.environ.pop, STAGING, None)
        else:
            self.undo.callback(os.environ.update, {STAGING: usual})
        os.environ[STAGING] = str(self.folder / "wandb")

    def _start(self, run_id: str, config: dict[str, Any], mode: Any) -> Any:
        import wandb

        # `wandb agent` gives each launch a new id, which would win over ours.
        shared = wandb.setup().settings
        if shared.sweep_id and shared.run_id != run_id:
            self.undo.callback(setattr, shared, "sweep_id", shared.sweep_id)
            shared.sweep_id = None
        settings = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", CONNECT_SECONDS)),
            finish_timeout=UPLOAD_SECONDS if self.options["upload_best"] else FINISH_SECONDS,
            finish_timeout_raises=True,
            # run.json has the command line and the code's state, with any key taken out.
            x_disable_meta=True,
            disable_git=True,
            save_code=False,
        )
        # Where the config says nothing, W&B's own variables apply.
        keys = ("project", "entity", "group", "name")
        labels: Any = {key: str(self.options[key]) for key in keys if self.options[key] is not None}
        labels.setdefault("name", os.environ.get("WANDB_NAME") or self.folder.name)
        run = wandb.init(
            id=run_id,
            resume="allow",  # offline too, or `wandb sync` lets each launch overwrite the last
            dir=self.folder,
            mode=mode,
            reinit="create_new",
            settings=settings,
            tags=self.options["tags"] or None,
            **labels,
        )
        run.config.update(config, allow_val_change=True)
        # W&B drops a point whose own step goes back, as ours does on a resume.
        run.define_metric("*", step_metric="step")
        return run

    def log_numbers(self, step: int, values: Numbers) -> None:
        self.waiting.append({"step": step, **values})

    def log_speed(self, step: int, values: Mapping[str, Any]) -> None:
        self.log_numbers(step, speed_as_metrics(values))

    def progress(self, step: int) -> None:
        # `log` comes when the GPU stands idle, and this while it is busy.
        self.flush()

    def flush(self) -> None:
        while self.waiting:
            self.run.log(self.waiting.pop(0))

    def log_media(self, step: int, name: str, item: Media) -> None:
        try:
            self.waiting.append({"step": step, name: _for_wandb(item)})
        except (TypeError, ValueError) as error:  # no reason to lose the numbers
            warn(f"W&B does not take {name} ({first_line(error)}). It is in media/.")

    def close(self, summary: Mapping[str, Any]) -> None:
        self.flush()
        best = summary.get("best")
        self.run.summary.update({"status": summary["status"], "best": best})
        self.run.summary.update(summary.get("metrics", {}))
        try:
            if best and self.options["upload_best"] and summary["status"] in DONE:
                self._upload(self.folder / best["path"])
        finally:
            with self.undo:
                self.run.finish(exit_code=self._exit_code(summary))

    def _exit_code(self, summary: Mapping[str, Any]) -> int:
        """W&B shows a run as finished, killed, preempted or failed."""
        if summary["status"] != "interrupted":
            return int(summary["status"] not in DONE)
        if "SIGINT" in summary["reason"]:
            return KILLED
        self.run.mark_preempting()
        return 1

    def _upload(self, checkpoint: Path) -> None:
        import wandb

        from ..checkpoint_file import shards_of

        artifact = wandb.Artifact(f"best-{self.run.id}", "model")
        artifact.add_file(str(checkpoint))
        for shard in shards_of(checkpoint):
            artifact.add_file(str(shard), "/".join(shard.parts[-3:]))
        self.run.log_artifact(artifact)

    def discard(self) -> None:
        import wandb

        wandb_calls.withdraw()
        self.undo.close()
        with suppress(Exception, SystemExit):
            wandb.teardown()  # or it tries again when Python exits, and prints a traceback


def _for_wandb(item: Media) -> Any:
    import wandb

    if isinstance(item, Image):
        return wandb.Image(item.as_rgb())
    if isinstance(item, Text):
        return wandb.Html(f"<pre>{html.escape(item.text)}</pre>", data_is_not_path=True)
    if isinstance(item, Histogram):
        return wandb.Histogram(np_histogram=(np.array(item.counts), np.array(item.edges)))
    rows = [list(map(_cell, row)) for row in item.rows]
    return wandb.Table(list(map(str, item.columns)), rows, allow_mixed_types=True)


def _cell(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, int | float | str | None) else str(value)
