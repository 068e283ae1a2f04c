import math

from pydantic import PositiveInt
from torch import Tensor, nn


class MLP(nn.Module):
    """One hidden layer. `outputs` replaces the number of classes, for embeddings or regression."""

    def __init__(
        self,
        input_shape: list[int],
        num_classes: PositiveInt = 1,
        hidden: PositiveInt = 128,
        outputs: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        self.body = nn.Linear(math.prod(input_shape), hidden)
        self.head = nn.Linear(hidden, outputs or num_classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs.flatten(1)).relu())
