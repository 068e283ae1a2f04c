"""Keeps W&B API keys out of everything that is written or printed."""

import os
import re

_KEY = re.compile(r"(?<=WANDB_API_KEY)(\W{1,6})[\w-]{40,}|wandb_v1_[\w-]{40,}")


def redact(text: str) -> str:
    key = os.environ.get("WANDB_API_KEY", "").strip()
    if len(key) >= 20:  # a placeholder such as "x" would match everywhere
        text = text.replace(key, "REDACTED")
    return _KEY.sub(lambda match: f"{match[1] or ''}REDACTED", text)


def holds_key(text: str) -> bool:
    return redact(text) != text
