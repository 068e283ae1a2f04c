from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from instep import Batch, Mean, Outputs, Rows, Task, gather

from .class_scores import class_names
from .embedding_scores import k_means, neighbours, nmi


class Retrieval(Task):
    """Supervised contrastive learning: a class's samples attract, and all others repel."""

    def __init__(
        self,
        model: nn.Module,
        ks: list[PositiveInt],
        temperature: PositiveFloat = 0.1,
        classes: list[str] | None = None,
    ) -> None:
        super().__init__(model)
        self.ks, self.temperature, self.classes = ks, temperature, classes

    def embed(self, inputs: Tensor) -> Tensor:
        return F.normalize(self.model(inputs).float())

    def contrast(self, embeddings: Tensor, labels: Tensor) -> Mean:
        itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        logits = (embeddings @ embeddings.T).float().div(self.temperature).masked_fill(itself, -1e9)
        positives = (labels[:, None] == labels) & ~itself
        losses = -(logits.log_softmax(1) * positives).sum(1) / positives.sum(1).clamp_min(1)
        return Mean(losses.sum(), positives.any(1).sum())

    def loss(self, batch: Batch) -> Mean:
        inputs, labels = batch
        return self.contrast(gather(self.embed(inputs)), gather(labels))

    def evaluate(self, batch: Batch) -> Outputs:
        inputs, labels = batch
        embeddings = self.embed(inputs)
        return {
            "loss": self.contrast(embeddings, labels),
            "embedding": Rows(embeddings),
            "label": Rows(labels),
        }

    def score(self, rows: Mapping[str, Tensor]) -> Mapping[str, Any]:
        labels, embeddings = rows["label"], rows["embedding"].to(self.steps_done.device)
        if (labels < 0).any():
            return {}
        hits = labels[neighbours(embeddings, max(self.ks)).cpu()] == labels[:, None]
        recalls = {f"recall@{k}": hits[:, :k].any(1).double().mean() for k in self.ks}
        clusters = k_means(rows["embedding"], len(labels.unique()))
        # Accuracy is that of a nearest-neighbour classifier, which is recall@1.
        return recalls | {"nmi": nmi(labels, clusters), "accuracy": hits[:, :1].double().mean()}

    def predictions(self, rows: Mapping[str, Tensor]) -> Mapping[str, Sequence[Any]]:
        alone = len(rows["label"]) == 1
        nearest = torch.tensor([0]) if alone else neighbours(rows["embedding"], 1).flatten()
        return {
            "label": class_names(rows["label"], self.classes),
            "prediction": class_names(rows["label"][nearest], self.classes),
            "neighbour": nearest.tolist(),
        }
