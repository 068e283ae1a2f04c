"""What fine-tuning and pre-training both need to know of a Hugging Face model."""

from typing import Any

from torch import Tensor

from instep import Mean, Refused


def positions(model: Any) -> int:
    """How many tokens it can read at once."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**30


def check_fits(model: Any, vocab_size: int, length: int, length_key: str) -> None:
    if vocab_size > (own := model.config.get_text_config().vocab_size):
        raise Refused(
            f"The data has {vocab_size:,} kinds of tokens, and the model {own:,}. "
            "Make the tokens with the model's own tokenizer."
        )
    if length > (limit := positions(model)):
        raise Refused(f"This model reads at most {limit} tokens. Set {length_key}={limit}.")


def router_weight(model: Any) -> float:
    """Of the loss that balances a mixture of experts. It counts if the model's config asks."""
    config = model.config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return 0.0
    for name in ("router_aux_loss_coef", "aux_loss_coef"):
        if hasattr(config, name):
            return getattr(config, name)
    raise Refused("This model's router loss is unknown. Set +model.output_router_logits=false.")


def without_router_loss(model: Any) -> dict[str, bool]:
    """Arguments for `generate`, in which the model would fail to work that loss out."""
    has_one = getattr(model.config.get_text_config(), "output_router_logits", False)
    return {"output_router_logits": False} if has_one else {}


def with_router_loss(loss: Mean, router_loss: Tensor, weight: float) -> dict[str, Mean]:
    """The router's loss is a mean over the batch, so it counts as much as the batch's tokens."""
    total, count = router_loss.float() * loss.count, loss.count
    return {"loss": Mean(loss.total + weight * total, count), "router_loss": Mean(total, count)}
