"""What training and evaluating have in common."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from ... import extras
from ...engine import kernels
from ...utils import devices, distributed, seeding
from ...utils.errors import Failure
from ..config import Config, schema
from .request import Request


class Job:
    def __init__(self, request: Request, device: torch.device) -> None:
        self.request, self.config, self.device = request, request.config, device
        self.trainer = schema.trainer(request.config)

    @property
    def logs_to_wandb(self) -> bool:
        return False

    def run(self) -> str | None:
        """Returns the folder of the results. A stop signal raises only where the job lets it."""
        raise NotImplementedError

    def abandon(self, failure: Failure, arose_here: bool) -> None:
        """Tidies up after `failure`, perhaps from another thread. It may hold no collective."""

    def describe_ranks(self) -> str:
        hosts = Counter(distributed.hosts())
        count = hosts.total()
        spread = f", {len(hosts)} hosts" if len(hosts) > 1 else ""
        return f"{count} {'rank' if count == 1 else 'ranks'} ({devices.name(self.device)}{spread})"


@contextmanager
def torch_settings(config: Config, device: torch.device) -> Iterator[None]:
    """Sets torch up, and leaves a notebook's own settings and generators as they were."""
    with ExitStack() as undo:
        undo.enter_context(seeding.preserved(device))
        undo.enter_context(kernels.chosen(device, config["trainer"]["deterministic"]))
        for extra in extras.in_use(config):
            undo.enter_context(extra.torch_settings())
        if devices.has_streams(device):
            devices.module(device).set_device(device)
            undo.enter_context(devices.module(device).stream(_main_stream(device)))
        yield


@cache
def _main_stream(device: torch.device) -> torch.Stream:
    """No graph can be captured on the default stream, and DDP keeps its first stream."""
    return devices.module(device).Stream(device)
