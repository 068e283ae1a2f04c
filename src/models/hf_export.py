"""Writes a Hugging Face model so that a plain `from_pretrained` gives the one that was scored."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

# The options of `from_pretrained` that say how to reach a model, and not which model it is.
ACCESS = ("token", "cache_dir", "local_files_only", "trust_remote_code")


def without_peft(model: Any) -> Any:
    """Hugging Face's own model. Any adapter's layers are still in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def access_options(model: Any) -> dict[str, Any]:
    return {k: v for k, v in getattr(model, "load_options", {}).items() if k in ACCESS}


def ends_of(generation: Any) -> list[int]:
    ends = generation.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def export(model: Any, folder: Path, stop_tokens: Collection[int] = ()) -> None:
    """An adapter is written alone, if that is enough. Otherwise it is merged into `model`."""
    inner = without_peft(model)
    generation = copy.deepcopy(inner.generation_config)
    if unknown := [token for token in stop_tokens if token not in ends_of(generation)]:
        generation.eos_token_id = ends_of(generation) + unknown
    if inner is not model:
        # Whoever opens an adapter gets its base's newest revision, config and stop tokens.
        options = getattr(model, "load_options", {}).keys() - {*ACCESS, "attn_implementation"}
        can_merge = not getattr(model.active_peft_config, "lora_bias", False)
        if not (options or (unknown and can_merge)) and _write_adapter(model, folder):
            if unknown:
                print(f"This adapter cannot be merged, so tell generate to stop at {unknown} too.")
            return
        inner = merged(model.cpu())
    # The method refuses settings that many models have, such as a temperature without sampling.
    inner.generation_config = transformers.GenerationConfig()
    inner.save_pretrained(folder)
    inner.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")


def _write_adapter(model: Any, folder: Path) -> bool:
    """Opens what it has written. Some kinds of adapter change the base, or do not load again."""
    before, ours = set(folder.iterdir()), without_peft(model).state_dict()
    model.save_pretrained(folder)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        opened = transformers.AutoModelForCausalLM.from_pretrained(folder, **access_options(model))
        theirs = opened.state_dict()
    except Exception:
        theirs = {}
    finally:
        transformers.logging.set_verbosity(verbosity)
    if ours.keys() == theirs.keys() and all(_are_equal(ours[key], theirs[key]) for key in ours):
        return True
    for path in set(folder.iterdir()) - before:
        path.unlink()
    return False


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """As far as the coarser of their types can tell."""
    dtype = min(one.dtype, other.dtype, key=lambda each: each.itemsize)
    return torch.equal(one.to("cpu", dtype), other.to("cpu", dtype))


def merged(adapted: Any) -> Any:
    """The base with the adapter added in, in fp32: bfloat16 would round small changes away."""
    inner = without_peft(adapted.float())
    # An adapter may sit on one of two tied weights, such as the head, so all are untied first.
    seen = set()
    for module in inner.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, name, nn.Parameter(weight.detach().clone(), requires_grad=False))
            seen.add(weight)
    model = adapted.merge_and_unload()
    if getattr(model.config, "tie_word_embeddings", False):
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if is_tied := torch.equal(head.weight, embedding.weight):
            head.weight = embedding.weight
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = is_tied
    return model
