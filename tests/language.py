"""A tiny Hugging Face model with its tokenizer, made here, and rows to train it on."""

import json
import random
from pathlib import Path

import torch

CAPITALS = {"France": "Paris", "Peru": "Lima", "Mexico": "Mexico City", "Japan": "Tokyo"}
QUESTIONS = ["What is the capital of {}?", "{}:", "Say, if you know it, the capital of {}."]
END = "<|end|>"


def rows(count=40):
    dice = random.Random(0)
    countries = [dice.choice(list(CAPITALS)) for _ in range(count)]
    return [
        {"prompt": dice.choice(QUESTIONS).format(c), "completion": f" {CAPITALS[c]}"}
        for c in countries
    ]


def write_lines(path, objects):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in objects))


def make_model(folder, seed=0):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    learnt = ByteLevelBPETokenizer()
    texts = [row["prompt"] + row["completion"] for row in rows()]
    learnt.train_from_iterator(texts, vocab_size=300, special_tokens=[END], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=learnt._tokenizer, eos_token=END).save_pretrained(
        folder
    )
    torch.manual_seed(seed)
    sizes = {"vocab_size": 300, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    GPT2LMHeadModel(config).save_pretrained(folder)


def tiny_model(once):
    """Its folder. pairs.jsonl lies beside it."""

    def fill(home):
        make_model(home / "model")
        write_lines(home / "pairs.jsonl", rows())

    return once("language", fill) / "model"
