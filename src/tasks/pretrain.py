"""Pre-training on `data=tokens`, with our GPT or a Hugging Face model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from instep import Batch, Outputs, Refused, Rows

from .language_model import LanguageModel


class Pretrain(LanguageModel):
    def __init__(
        self, model: Any, vocabulary: int, context: int, tokenizer: str | None = None
    ) -> None:
        super().__init__(model, vocabulary="", context=context)
        self.tokenizer = tokenizer
        if hasattr(model, "config"):
            _check_fits(model.config, vocabulary, context)
        self.flops_per_token = _flops_per_token(model, context)  # the run reports MFU from this

    def logits(self, tokens: Tensor) -> Tensor:
        if hasattr(self.model, "config"):
            return self.model(input_ids=tokens, use_cache=False).logits
        return self.model(tokens)

    def evaluate(self, batch: Batch) -> Outputs:
        return {**super().evaluate(batch), "tokens": Rows((batch[1] >= 0).sum(1))}

    def score(self, rows: Mapping[str, Tensor]) -> Mapping[str, Any]:
        total = (rows["window_loss"].double() * rows["tokens"]).sum()
        return {"perplexity": (total / rows["tokens"].sum()).exp()}

    def export_best(self, folder: Path) -> None:
        if hasattr(self.model, "save_pretrained"):
            from transformers import AutoTokenizer

            self.model.save_pretrained(folder)
            if self.tokenizer:
                AutoTokenizer.from_pretrained(self.tokenizer).save_pretrained(folder)
            else:
                print("The export has no tokenizer, since the token files came without one.")


def _check_fits(config: Any, vocab_size: int, context: int) -> None:
    if vocab_size > config.vocab_size:
        raise Refused(
            f"The data has {vocab_size:,} kinds of tokens, and the model {config.vocab_size:,}. "
            "Make the tokens with the model's own tokenizer."
        )
    if context > (limit := getattr(config, "max_position_embeddings", None) or context):
        raise Refused(f"This model reads at most {limit} tokens. Set data.context={limit}.")


def _flops_per_token(model: Any, context: int) -> int | None:
    """PaLM's estimate for a training step: 6 for each weight in a product, and the attention."""
    if not all(weight.requires_grad for weight in model.parameters()):
        return None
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
