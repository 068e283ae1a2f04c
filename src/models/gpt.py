from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from instep import Refused


class GPT(nn.Module):
    """A decoder-only transformer with rotary positions, no biases, and tied embeddings."""

    angles: Tensor

    def __init__(
        self,
        vocabulary: str | int,  # the characters of data=text, or the number of kinds of tokens
        context: PositiveInt,
        layers: PositiveInt = 4,
        heads: PositiveInt = 4,
        width: PositiveInt = 128,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
    ) -> None:
        super().__init__()
        vocab_size = vocabulary if isinstance(vocabulary, int) else len(vocabulary)
        if width % (2 * heads):
            raise Refused(f"model.width={width} must be a multiple of twice model.heads={heads}.")
        self.embedding = nn.Embedding(vocab_size, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        speeds = 10_000 ** -torch.linspace(0, 1, width // heads // 2 + 1)[:-1]
        self.register_buffer("angles", torch.arange(context)[:, None] * speeds, persistent=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:  # what adds to the residual stream starts smaller
                shrink = (2 * layers) ** 0.5 if "_out" in name else 1
                nn.init.normal_(weight, std=0.02 / shrink)

    def forward(self, tokens: Tensor) -> Tensor:
        angles = self.angles[: tokens.shape[1]]
        rotation = angles.cos(), angles.sin()
        stream = self.dropout(self.embedding(tokens))
        for block in self.blocks:
            stream = block(stream, rotation)
        return F.linear(self.norm(stream), self.embedding.weight)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, stream: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        mixed = self.attention_in(self.attention_norm(stream)).unflatten(2, (3, self.heads, -1))
        query, key, value = mixed.permute(2, 0, 3, 1, 4)
        query, key = _rotate(query, *rotation), _rotate(key, *rotation)
        dropout = self.dropout.p if self.training else 0.0
        attended = F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True
        )
        stream = stream + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        return stream + self.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(stream)))))


def _rotate(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = vectors.chunk(2, -1)
    cos, sin = cos.to(vectors.dtype), sin.to(vectors.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)
