from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt
from torch import Tensor, nn

from instep import Batch, Mean, Outputs, Phase, Rows, Task, Text


class LanguageModel(Task):
    """Predicts the next token. A negative target is padding, so the loss is a mean over tokens."""

    def __init__(
        self, model: nn.Module, vocabulary: str, context: int, sample_length: NonNegativeInt = 200
    ) -> None:
        super().__init__(model)
        self.vocabulary, self.context, self.sample_length = vocabulary, context, sample_length

    def logits(self, tokens: Tensor) -> Tensor:
        return self.model(tokens)

    def loss(self, batch: Batch) -> Mean:
        tokens, targets = batch
        return Mean(token_losses(self.logits(tokens), targets).sum(), (targets >= 0).sum())

    def evaluate(self, batch: Batch) -> Outputs:
        tokens, targets = batch
        logits, counts = self.logits(tokens), (targets >= 0).sum(1)
        losses = token_losses(logits, targets).sum(1)
        return {
            "loss": Mean(losses.sum(), counts.sum()),
            "accuracy": Mean((logits.argmax(2) == targets).sum(), counts.sum()),
            "window_loss": Rows(losses / counts),
        }

    def score(self, rows: Mapping[str, Tensor]) -> Mapping[str, Any]:
        tokens = self.steps_done.new_full((1, 1), max(self.vocabulary.find("\n"), 0))
        for _ in range(self.sample_length):
            chances = self.logits(tokens[:, -self.context :])[:, -1].softmax(1)
            tokens = torch.cat([tokens, chances.multinomial(1)], 1)
        return {"sample": Text("".join(self.vocabulary[token] for token in tokens[0, 1:].tolist()))}

    def phases(self) -> Sequence[Phase]:
        matrices = [weight for weight in self.parameters() if weight.ndim > 1]
        vectors = [weight for weight in self.parameters() if weight.ndim <= 1]
        return [Phase([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}])]


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    flat = F.cross_entropy(
        logits.flatten(0, 1), targets.flatten().clamp_min(-1), ignore_index=-1, reduction="none"
    )
    return flat.view_as(targets)
