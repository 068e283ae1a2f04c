import pytest
import torch
from PIL import Image

from instep import fit, load_config, load_run
from instep.tasks.gan import Adversarial
from tests.helpers import checkpoint
from tests.tasks.examples import SHORT, assert_resumes_and_evaluates, on_three_ranks


class Checked(Adversarial):
    """Fails unless all ranks hold the same weights, and each phase keeps to its own."""

    def forge(self, batch):
        self.gradient = self.model.discriminator[0].weight.grad.clone()
        return super().forge(batch)

    def after_step(self):
        assert torch.equal(self.gradient, self.model.discriminator[0].weight.grad)
        if torch.distributed.is_initialized():
            own = torch.nn.utils.parameters_to_vector(self.parameters())
            largest = own.clone()
            torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX)
            assert torch.equal(own, largest)


def test_two_optimizers_keep_three_ranks_in_step(on_ranks):
    runs = on_three_ranks(
        on_ranks, "gan", ["experiment=gan", "model.width=8", f"task._target_={__name__}.Checked"]
    )
    assert_resumes_and_evaluates(runs)
    assert {"train/discriminator/loss", "train/generator/loss"} <= load_run(
        runs / "unbroken"
    ).history[0].keys()
    assert Image.open(runs / "unbroken/media/val_images_00000003.png").size == (8 * 28, 8 * 28)


@pytest.mark.slow
def test_both_halves_learn():
    for name, rate in (("start", 0), ("run", 1e-3)):
        fit(
            load_config(
                [*SHORT, "experiment=gan", "debug=fast", f"optimizer.lr={rate}", f"run_dir={name}"]
            )
        )
    start, end = checkpoint("start")["model"], checkpoint("run")["model"]
    assert not any(torch.equal(start[name], end[name]) for name in start)
