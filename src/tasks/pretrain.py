"""Pre-training on `data=tokens`, with our GPT or a Hugging Face model."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from instep import Batch, Mean, Outputs, Rows

from . import hf
from .bits_per_byte import bits_per_byte, bytes_in, bytes_of_tokens
from .language_model import LanguageModel, token_losses


class Pretrain(LanguageModel):
    def __init__(
        self, model: Any, vocabulary: int, context: int, tokenizer: str | None = None
    ) -> None:
        super().__init__(model, vocabulary="", context=context)
        self.tokenizer, self.router_weight = tokenizer, 0.0
        if hasattr(model, "config"):
            hf.check_fits(model, vocabulary, context, "data.context")
            self.router_weight = hf.router_weight(model)
        self.flops_per_token = _flops_per_token(model, context)  # the run reports MFU from this

    def logits(self, tokens: Tensor) -> Tensor:
        if hasattr(self.model, "config"):
            return self.model(input_ids=tokens, use_cache=False).logits
        return self.model(tokens)

    def loss(self, batch: Batch) -> Any:
        if not self.router_weight:
            return super().loss(batch)
        tokens, targets = batch
        output = self.model(input_ids=tokens, attention_mask=targets >= 0, use_cache=False)
        loss = Mean(token_losses(output.logits, targets).sum(), (targets >= 0).sum())
        return hf.with_router_loss(loss, output.aux_loss, self.router_weight)

    def evaluate(self, batch: Batch) -> Outputs:
        outputs = {**super().evaluate(batch), "tokens": Rows((batch[1] >= 0).sum(1))}
        if self.tokenizer and (sizes := _token_sizes(self.tokenizer)) is not None:
            outputs["bytes"] = Rows(bytes_in(batch[1], sizes))
        return outputs

    def score(self, rows: Mapping[str, Tensor]) -> Mapping[str, Any]:
        total = (rows["window_loss"].double() * rows["tokens"]).sum()
        scores = {"perplexity": (total / rows["tokens"].sum()).exp()}
        if "bytes" in rows:
            scores["bits_per_byte"] = bits_per_byte(total, rows["bytes"])
        return scores

    def export_best(self, folder: Path) -> None:
        if not hasattr(self.model, "save_pretrained"):
            return
        from transformers import AutoTokenizer

        from ..models.hf_export import export

        if not self.tokenizer:
            print("The export has no tokenizer, since the token files came without one.")
            export(self.model, folder)
            return
        tokenizer = AutoTokenizer.from_pretrained(self.tokenizer)
        export(self.model, folder, [tokenizer.eos_token_id])
        tokenizer.save_pretrained(folder)


@cache
def _token_sizes(tokenizer: str) -> Tensor | None:
    """From the file alone, so that our own GPT does not need transformers."""
    path = Path(tokenizer, "tokenizer.json")
    return bytes_of_tokens(path.read_text("utf-8")) if path.exists() else None


def _flops_per_token(model: Any, context: int) -> int | None:
    """PaLM's estimate for a training step: 6 for each weight in a product, and the attention."""
    config = getattr(model, "config", None)
    has_experts = any(
        hasattr(config, name) for name in ("num_experts_per_tok", "output_router_logits")
    )
    if has_experts or not all(weight.requires_grad for weight in model.parameters()):
        return None  # not every weight takes part in every product
    if hasattr(model, "config"):
        layers, width = model.config.num_hidden_layers, model.config.hidden_size
    elif hasattr(model, "blocks") and hasattr(model, "embedding"):
        layers, width = len(model.blocks), model.embedding.embedding_dim
    else:
        return None
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    weights = sum(w.numel() for w in model.parameters() if not any(w is t for t in tables))
    head = model.get_output_embeddings().weight if hasattr(model, "config") else tables[0]
    if any(head is table for table in tables):  # a tied table is a product too, at the end
        weights += head.numel()
    return 6 * weights + 12 * layers * width * context
