"""A small decoder-only transformer over characters."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ef21.lab.data.text import CONTEXT

_WIDTH = 128
_HEADS = 4
_LAYERS = 2


class Gpt(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.characters = _embedding(classes)
        self.positions = _embedding(CONTEXT)
        self.blocks = nn.Sequential(*(_Block() for _ in range(_LAYERS)))
        self.norm = nn.LayerNorm(_WIDTH)
        self.output = nn.Linear(_WIDTH, classes)

    def forward(self, characters: Tensor) -> Tensor:
        """The logits of the next character, at every position."""
        states = self.characters(characters) + self.positions.weight[: characters.shape[1]]
        logits: Tensor = self.output(self.norm(self.blocks(states)))
        return logits


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(_WIDTH)
        self.query_key_value = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.projection = nn.Linear(_WIDTH, _WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, states: Tensor) -> Tensor:
        packed = self.query_key_value(self.attention_norm(states))
        query, key, value = packed.unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.projection(attended.transpose(1, 2).flatten(2))
        return torch.add(states, self.feed_forward(states))


def _embedding(rows: int) -> nn.Embedding:
    # Embedding's own initializer, on the meta device, imports torch's compiler.
    table: nn.Embedding = nn.Embedding.from_pretrained(torch.empty(rows, _WIDTH), freeze=False)
    return table
