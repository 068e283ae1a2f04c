from contextlib import nullcontext
from difflib import get_close_matches
from pathlib import Path

import torch
from filelock import FileLock
from pydantic import PositiveInt
from torch import Tensor, nn

from instep import Refused, RunFailed

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class TorchvisionModel(nn.Module):
    """A torchvision classifier with a new last layer.

    `weights` is null, one of torchvision's names such as DEFAULT, or a file with a state dict.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        num_classes: PositiveInt,
        weights: str | None = None,
        outputs: PositiveInt | None = None,
        restoring: bool = False,
    ) -> None:
        super().__init__()
        # torchvision builds these differently when it is given weights, so they always get them.
        needs_weights = name in ("googlenet", "inception_v3") or "SWAG_E2E" in str(weights)
        self.net = _load(name, None if restoring and not needs_weights else weights)
        linear = [path for path, layer in self.net.named_modules() if isinstance(layer, nn.Linear)]
        if not linear:
            raise Refused(f"model.name={name} does not end in a linear layer. Choose another.")
        self.head_path, self.pretrained = linear[-1], weights is not None
        head = nn.Linear(self.head.in_features, outputs or num_classes)
        self.net.set_submodule(self.head_path, head)
        # ImageNet's statistics, for images that run from -1 to 1.
        mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD]).view(2, 3, 1, 1)
        self.register_buffer("mean", mean * 2 - 1, persistent=False)
        self.register_buffer("std", std * 2, persistent=False)
        self.to(memory_format=torch.channels_last)

    @property
    def head(self) -> nn.Linear:
        return self.net.get_submodule(self.head_path)  # type: ignore[return-value]

    def forward(self, images: Tensor) -> Tensor:
        images = images.expand(-1, 3, -1, -1)  # grey becomes RGB
        return self.net((images - self.mean) / self.std if self.pretrained else images)


def _load(name: str, weights: str | None) -> nn.Module:
    from torchvision import models

    if name not in (known := models.list_models(models)):
        nearest = get_close_matches(name.lower(), known, n=1, cutoff=0)[0]
        raise Refused(f"torchvision has no classifier named {name}. Did you mean {nearest}?")
    if weights is None or Path(weights).is_file():
        net = models.get_model(name)
        if weights is not None:
            net.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
        return net
    if weights not in (offered := models.get_model_weights(name).__members__):
        raise Refused(f"model.weights={weights} is neither a file nor one of {', '.join(offered)}.")
    # Every rank builds the model. The first one downloads, and the others then find the file.
    cached = Path(torch.hub.get_dir(), "checkpoints", Path(offered[weights].url).name)
    try:
        with nullcontext() if cached.exists() else FileLock(f"{cached}.lock"):
            return models.get_model(name, weights=weights)
    except OSError as error:
        raise RunFailed(
            f"{offered[weights].url} could not be downloaded: {error}\n"
            "Fetch it on another machine, and set model.weights=FILE."
        ) from error
