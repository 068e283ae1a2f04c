"""A loss for each byte of text, which does not depend on how a tokenizer has cut the text."""

import json
import math
import re

import torch
from torch import Tensor


def bytes_of_tokens(tokenizer_json: str) -> Tensor | None:
    """How many bytes each token stands for. None, if its tokens do not spell the text out."""
    described = json.loads(tokenizer_json)
    vocabulary, decoder = described["model"]["vocab"], json.dumps(described["decoder"])
    if isinstance(vocabulary, list):  # of pieces, with their scores
        vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
    if "ByteLevel" in decoder:  # each character of a piece is one byte
        sizes = {token: len(piece) for piece, token in vocabulary.items()}
    elif json.dumps("▁") in decoder:
        sizes = {token: _size_of_sentencepiece(piece) for piece, token in vocabulary.items()}
    else:
        return None
    for added in described["added_tokens"]:
        size = _size_of_sentencepiece(added["content"])
        sizes[added["id"]] = 0 if added["special"] else size
    return torch.tensor([sizes.get(token, 0) for token in range(max(sizes) + 1)])


def _size_of_sentencepiece(piece: str) -> int:
    return 1 if re.fullmatch("<0x[0-9A-F]{2}>", piece) else len(piece.replace("▁", " ").encode())


def bytes_in(targets: Tensor, sizes: Tensor) -> Tensor:
    """For each row. A negative target does not count."""
    return (sizes.to(targets.device)[targets.clamp(0, len(sizes) - 1)] * (targets >= 0)).sum(1)


def bits_per_byte(total_loss: Tensor, byte_counts: Tensor) -> Tensor:
    return total_loss / math.log(2) / byte_counts.sum()
