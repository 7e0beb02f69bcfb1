"""A decoder of 114,000 parameters over characters: two blocks of width 64, with two heads."""

from torch import Tensor, nn
from torch.nn import functional

CHARACTERS = 96
CONTEXT = 32

_WIDTH = 64
_HEADS = 2


class SmallTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, _WIDTH)
        self.positions = nn.Embedding(CONTEXT, _WIDTH)
        self.blocks = nn.Sequential(_Block(), _Block(), nn.LayerNorm(_WIDTH))
        self.output = nn.Linear(_WIDTH, CHARACTERS)

    def forward(self, characters: Tensor) -> Tensor:
        return self.output(self.blocks(self.characters(characters) + self.positions.weight))


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query_key_value = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.projection = nn.Linear(_WIDTH, _WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, states: Tensor) -> Tensor:
        packed = self.query_key_value(states).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*packed, is_causal=True)
        states = states + self.projection(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)
