"""Your own code, run every so many steps."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ..utils import activity, seeding
from ..utils.logging.media import Media
from .evaluation import numbers_and_media
from .learner import Learner
from .modes import eval_mode
from .task import Task


class Callback:
    """Code that runs every so many steps. Configure it as `callbacks.NAME: {_target_, every}`."""

    def on_step(self, task: Task, step: int) -> Mapping[str, float | Tensor | Media] | None:
        """Runs on every rank after each `every`-th step, in eval mode and without gradients.

        What it returns on rank 0 is logged as `NAME/KEY`. It may read values back from the GPU.
        What it changes in its attributes is saved.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an on_step(task, step) method.")


@dataclass(frozen=True)
class Callbacks:
    """A run's callbacks by name, each with its `every`."""

    configured: Mapping[str, tuple[Callback, int]]

    def is_due(self, step: int) -> bool:
        return any(step % every == 0 for _, every in self.configured.values())

    def run(self, learner: Learner, step: int) -> tuple[dict[str, float], dict[str, Media]]:
        """Runs those that are due, and returns their numbers and their media."""
        task, plan = learner.task, learner.plan
        numbers: dict[str, float] = {}
        media: dict[str, Media] = {}
        for name, (callback, every) in self.configured.items():
            if step % every == 0:
                # The same draws on every rank, and in a resumed run.
                seeding.seed_all("callback", plan.seed, step, name, device=plan.device)
                whole = learner.strategy.whole_weights(task, with_gradients=True)
                with activity.timed("callbacks"), whole, eval_mode(task):
                    returned = callback.on_step(task, step)
                own_numbers, own_media = numbers_and_media(returned, name, f"The callback {name}")
                numbers |= own_numbers
                media |= own_media
        # A callback may change the weights, as pruning does. The ranks must not drift apart.
        learner.strategy.replicas.broadcast()
        return numbers, media
