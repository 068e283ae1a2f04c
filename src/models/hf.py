"""`model=hf`: a causal language model from Hugging Face, with or without LoRA."""

import warnings
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import nn

from instep import Refused


def load(
    name: str,
    lora: dict[str, Any] | None = None,
    dtype: Literal["float32", "bfloat16"] = "float32",
    pretrained: bool = True,
    restoring: bool = False,
    vocabulary: int | str | None = None,  # these two are filled in from data=tokens
    tokenizer: str | None = None,
    **options: Any,
) -> nn.Module:
    """`name` is a hub name or a folder. Further keys go to `from_pretrained`."""
    if lora is not None and not pretrained:
        raise Refused("With model.pretrained=false, all weights must train. Set model.lora=null.")
    _quieten()
    model: Any
    kind, options = transformers.AutoModelForCausalLM, options | {"dtype": getattr(torch, dtype)}
    try:
        # The hub's cache has a lock for each file, so one rank downloads, and the others wait.
        if pretrained and not restoring:
            model = kind.from_pretrained(name, **options)
        else:
            config = transformers.AutoConfig.from_pretrained(name, **options)
            own = {k: options[k] for k in ("dtype", "trust_remote_code") if k in options}
            model = kind.from_config(config, **own)
    except (OSError, ValueError) as error:
        raise Refused(
            f"model.name={name} cannot be loaded as a causal language model: "
            f"{str(error).strip().splitlines()[0]}"
        ) from None
    if getattr(model.config, "is_decoder", True) is False:
        _check_causal(name, model)
    if isinstance(vocabulary, int) and not restoring:
        _fit_to_tokens(model, pretrained, vocabulary, tokenizer)
    if lora is not None:
        model = _with_lora(model, lora, options.get("revision"))
    # It arrives in eval mode, where the engine would leave its frozen blocks, without dropout.
    return model.train()


def _check_causal(name: str, model: Any) -> None:
    """Models such as BERT load too, but they see the token that they are to predict."""
    with torch.no_grad():
        logits = model.eval()(torch.tensor([[1, 2], [1, 3]])).logits[:, 0].float()
    if not torch.allclose(logits[0], logits[1], atol=1e-4):
        raise Refused(f"model.name={name} is no causal language model: it reads ahead.")


def _fit_to_tokens(model: Any, pretrained: bool, vocab_size: int, tokenizer: str | None) -> None:
    """nanoGPT's files come without their tokenizer, so there only its size can be compared."""
    load_tokenizer = transformers.AutoTokenizer.from_pretrained
    theirs = load_tokenizer(tokenizer) if tokenizer and Path(tokenizer).is_dir() else None
    if pretrained:
        own = load_tokenizer(model.name_or_path).get_vocab()
        fits = own == theirs.get_vocab() if theirs else max(own.values()) + 1 == vocab_size
        if not fits:
            raise Refused(
                f"The data's tokens are not those of {model.name_or_path}. Make them with its "
                "tokenizer, or start from new weights with model.pretrained=false."
            )
    elif theirs:
        for config in (model.config, model.generation_config):
            config.bos_token_id, config.eos_token_id = theirs.bos_token_id, theirs.eos_token_id


def _with_lora(model: Any, settings: dict[str, Any], revision: str | None) -> nn.Module:
    import peft  # takes seconds

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself
            config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
            return peft.get_peft_model(model, config, revision=revision)
    except (TypeError, ValueError) as error:
        raise Refused(f"model.lora: {error}") from None


def _quieten() -> None:
    """Every rank would draw a bar for the weights."""
    from huggingface_hub.utils import enable_progress_bars

    transformers.logging.disable_progress_bar()
    enable_progress_bars()  # those of downloads
