import copy
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from instep import Batch, Mean, Outputs, Phase, Refused, Rows, Task

from .class_scores import class_names, confusion_table, macro_f1


class Classify(Task):
    """Batches are (inputs, labels). In evaluation, a negative label means that there is none."""

    def __init__(
        self,
        model: nn.Module,
        classes: list[str] | None = None,
        label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        ema: Annotated[float, Field(ge=0, lt=1)] | None = None,
        backbone_lr_scale: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(model)
        self.classes, self.label_smoothing, self.ema = classes, label_smoothing, ema
        self.backbone_lr_scale = backbone_lr_scale
        if backbone_lr_scale != 1 and not hasattr(model, "head"):
            raise Refused("task.backbone_lr_scale needs a model whose last layer is named `head`.")
        if backbone_lr_scale == 0:
            self.model.requires_grad_(False)
            self.model.head.requires_grad_(True)
        self.average = copy.deepcopy(model).requires_grad_(False) if ema else None

    def loss(self, batch: Batch) -> Mean:
        inputs, labels = batch
        logits = self.model(inputs)
        return Mean.of(
            F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.label_smoothing)
        )

    def evaluate(self, batch: Batch) -> Outputs:
        inputs, labels = batch
        logits = self.trained_model()(inputs).float()
        confidence, predictions = logits.softmax(1).max(1)
        known = labels >= 0
        losses = F.cross_entropy(logits, labels.clamp_min(0), reduction="none")
        return {
            "loss": Mean((losses * known).sum(), known.sum()),
            "accuracy": Mean((predictions == labels).sum(), known.sum()),
            "label": Rows(labels),
            "prediction": Rows(predictions),
            "confidence": Rows(confidence),
        }

    def score(self, rows: Mapping[str, Tensor]) -> Mapping[str, Any]:
        known = rows["label"] >= 0
        if not known.any():
            return {}
        pair = rows["label"][known], rows["prediction"][known]
        return {"macro_f1": macro_f1(*pair), "confusion": confusion_table(*pair, self.classes)}

    def predictions(self, rows: Mapping[str, Tensor]) -> Mapping[str, Sequence[Any]]:
        return {
            "label": class_names(rows["label"], self.classes),
            "prediction": class_names(rows["prediction"], self.classes),
            "confidence": rows["confidence"].double().round(decimals=4).tolist(),
        }

    def phases(self) -> Sequence[Phase]:
        if self.backbone_lr_scale == 1:
            return super().phases()
        head = list(self.model.head.parameters())
        backbone = [w for w in self.model.parameters() if not any(w is other for other in head)]
        return [Phase([{"params": head}, {"params": backbone, "lr_scale": self.backbone_lr_scale}])]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.backbone_lr_scale == 0:  # a frozen backbone keeps its BatchNorm statistics too
            self.model.eval()
            self.model.head.train(mode)
        return self

    def after_step(self) -> None:
        if self.average is not None and self.ema is not None:
            averages, latest = _floats(self.average), _floats(self.model)
            # At first the average follows closely, so it soon forgets the random start.
            share = (9 / (9 + self.steps_done)).clamp_min(1 - self.ema)
            changes = torch._foreach_sub(latest, averages)
            torch._foreach_mul_(changes, share)
            torch._foreach_add_(averages, changes)

    def trained_model(self) -> nn.Module:
        return self.model if self.average is None else self.average


def _floats(model: nn.Module) -> list[Tensor]:
    return [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
