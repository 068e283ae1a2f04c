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


# ---- Other architectures, with a chat template

SPECIAL = [END, "<|turn|>", "<|over|>", "<s>", "<unk>"]
TOOLS = "{% if tools %}<|turn|>tools {{ tools | tojson }}<|over|>\n{% endif %}"
CALLS = (
    "{% for call in m.tool_calls or [] %}"
    "[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %}"
)


def template(body="{{ m.content }}" + CALLS, head=TOOLS):
    turns = "{% for m in messages %}<|turn|>{{ m.role }}\n" + body + "<|over|>\n{% endfor %}"
    return head + turns + "{{ '<|turn|>assistant\\n' if add_generation_prompt else '' }}"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chats(count=8):
    pairs = ((row["prompt"], row["completion"].strip()) for row in rows(count))
    return [{"messages": [turn("user", q), turn("assistant", a)]} for q, a in pairs]


def make_tokenizer(folder, chat_template=None, pieces=False):
    """With `pieces`, it works as SentencePiece does, and puts <s> before each text."""
    from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer, processors
    from transformers import PreTrainedTokenizerFast

    learnt = SentencePieceBPETokenizer() if pieces else ByteLevelBPETokenizer()
    texts = [row["prompt"] + row["completion"] + "\nuser assistant 0123456789+=é" for row in rows()]
    learnt.train_from_iterator(texts, vocab_size=310, special_tokens=SPECIAL, show_progress=False)
    if pieces:
        with_start = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
        learnt._tokenizer.post_processor = with_start
    made = PreTrainedTokenizerFast(tokenizer_object=learnt._tokenizer, eos_token=END)
    made.chat_template = chat_template or template()
    made.save_pretrained(folder)
    return made


def make_base(folder, kind="Llama", generation=None, **settings):
    import transformers

    make_tokenizer(folder)
    sizes = {"vocab_size": 310, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
    sizes |= {"bos_token_id": 3, "eos_token_id": 0}
    if kind == "Gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
        text = sizes | {"head_dim": 16}
        sizes = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**sizes | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if generation:
        Path(folder, "generation_config.json").write_text(json.dumps(generation))
