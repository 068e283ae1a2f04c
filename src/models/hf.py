"""`model=hf`: a causal language model from Hugging Face, with or without LoRA."""

import json
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import find_adapter_config_file

from instep import Refused

from .hf_export import ACCESS, merged

WHERE = (*ACCESS, "revision", "subfolder")  # the options that lead to a model's files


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
    # bfloat16 is too coarse for small updates, so it is only for weights that stay frozen.
    of_weights = torch.float32 if lora is None else getattr(torch, dtype)
    try:
        model = _named(name, options, of_weights, with_weights=pretrained and not restoring)
    except (OSError, ValueError, TypeError) as error:
        raise Refused(
            f"model.name={name} cannot be loaded as a causal language model: "
            f"{str(error).strip().splitlines()[0]}"
        ) from None
    model.load_options = options  # for the tokenizer and the export
    if getattr(model.config, "rescale_every", 0):  # RWKV would divide its weights in eval mode
        model.config.rescale_every = options["rescale_every"] = 0
    if getattr(model.config, "is_decoder", True) is False:
        _check_causal(name, model)
    if isinstance(vocabulary, int) and pretrained and not restoring:
        _check_tokens(name, options, vocabulary, tokenizer)
    elif isinstance(vocabulary, int) and not pretrained and tokenizer and Path(tokenizer).is_dir():
        theirs = transformers.AutoTokenizer.from_pretrained(tokenizer)
        model.config.bos_token_id, model.config.eos_token_id = (
            theirs.bos_token_id,
            theirs.eos_token_id,
        )
        model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    trained = model if lora is None else _with_lora(model, lora)
    _freeze_what_reads_no_text(model)
    # It arrives in eval mode, where the engine would leave its frozen blocks, without dropout.
    return trained.train()


def _named(name: str, options: dict[str, Any], dtype: torch.dtype, with_weights: bool) -> Any:
    """If `name` is an adapter, such as an earlier run's export, it is merged into its base."""
    where = _only(options, *WHERE)
    where.pop("trust_remote_code", None)
    if (adapter := find_adapter_config_file(name, **where)) is None:
        return _base(name, options, dtype, with_weights)
    if any(Path(name).glob("model*.safetensors")):
        raise Refused(f"{name} holds both a model and an adapter. Move one of them away.")
    import peft

    about = json.loads(Path(adapter).read_bytes())
    of_base = options | {"revision": about.get("revision"), "subfolder": ""}
    model = _base(about["base_model_name_or_path"], of_base, dtype, with_weights)
    # Also for a checkpoint's weights: an adapter may have untied the head from the embedding.
    model = merged(peft.PeftModel.from_pretrained(model, name, torch_device="cpu", **where))
    for weight in model.parameters():  # and not the buffers, which are in fp32 for a reason
        weight.data = weight.data.to(dtype)
    return model.requires_grad_()


def _base(name: str, options: dict[str, Any], dtype: torch.dtype, with_weights: bool) -> Any:
    kind: Any = transformers.AutoModelForCausalLM
    if not with_weights:
        config = transformers.AutoConfig.from_pretrained(name, **options, dtype=dtype)
        model = kind.from_config(config, dtype=dtype, **_only(options, "trust_remote_code"))
        with suppress(OSError):  # not every model has one
            where = _only(options, *WHERE)
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **where)
        return model
    # The hub's cache has a lock for each file, so one rank downloads, and the others wait.
    model, report = kind.from_pretrained(name, **options, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise Refused(
            f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}. They would "
            "be random. Name a whole causal language model."
        )
    return model


def _only(options: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: options[key] for key in keys if key in options}


def _check_causal(name: str, model: Any) -> None:
    """Models such as BERT load too, but they see the token that they are to predict."""
    with torch.no_grad():
        logits = model.eval()(torch.tensor([[1, 2], [1, 3]])).logits[:, 0].float()
    if not torch.allclose(logits[0], logits[1], atol=1e-4):
        raise Refused(f"model.name={name} is no causal language model: it reads ahead.")


def _check_tokens(name: str, options: dict[str, Any], size: int, tokenizer: str | None) -> None:
    """nanoGPT's files come without their tokenizer, so there only its size can be compared."""
    load_tokenizer = transformers.AutoTokenizer.from_pretrained
    own = load_tokenizer(name, **_only(options, *WHERE)).get_vocab()
    theirs = load_tokenizer(tokenizer) if tokenizer and Path(tokenizer).is_dir() else None
    if not (own == theirs.get_vocab() if theirs else max(own.values()) + 1 == size):
        raise Refused(
            f"The data's tokens are not those of {name}. Make them with its tokenizer, or start "
            "from new weights with model.pretrained=false."
        )


def _with_lora(model: Any, settings: dict[str, Any]) -> nn.Module:
    import peft  # takes seconds

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself
            adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    except (TypeError, ValueError) as error:
        fix = " Set model.lora.lora_dropout=0." if "lora_dropout" in str(error) else ""
        raise Refused(f"model.lora: {error}{fix}") from None
    # peft keeps its own weights in fp32, but not those of `modules_to_save` or `bias`.
    for module in adapted.modules():
        if any(w.requires_grad and w.dtype == torch.bfloat16 for w in module.parameters(False)):
            module.float().register_forward_pre_hook(_in_float32)
            module.register_forward_hook(_out_in_bfloat16)
    return adapted


def _in_float32(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.float() if each.is_floating_point() else each for each in inputs)


def _out_in_bfloat16(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    return output.bfloat16()


def _freeze_what_reads_no_text(model: Any) -> None:
    """Such as Gemma 3's vision tower. It gets no gradient, and DDP would wait for one."""
    if model.config.get_text_config() is not model.config:
        for_text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        for weight in set(model.parameters()) - for_text:
            weight.requires_grad_(False)


def _quieten() -> None:
    """Every rank would draw a bar for the weights."""
    from huggingface_hub.utils import enable_progress_bars

    transformers.logging.disable_progress_bar()
    enable_progress_bars()  # those of downloads
