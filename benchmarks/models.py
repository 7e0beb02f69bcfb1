"""Models from 8 thousand to 124 million parameters, each with random batches of its shape."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ef21.lab import models as built_in
from ef21.lab.data.text import CONTEXT

BATCH = 32


@dataclass(frozen=True)
class Workload:
    name: str
    example: tuple[int, ...]
    """An image's shape, or a number of tokens."""
    classes: int

    @property
    def is_text(self) -> bool:
        return len(self.example) == 1

    @property
    def is_built_in(self) -> bool:
        return self.name != "gpt2"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (math.prod(self.example),) if self.name in ("logistic", "mlp") else self.example

    def build(self) -> nn.Module:
        if self.is_built_in:
            return built_in.build(self.name, self.input_shape, self.classes, seed=0)
        torch.manual_seed(0)
        return Gpt2(self.classes)

    def loss(self, model: nn.Module, batch: int = BATCH) -> Tensor:
        shape, device = (batch, *self.input_shape), next(model.parameters()).device
        if self.is_text:
            inputs = torch.randint(self.classes, shape, device=device)
        else:
            inputs = torch.rand(shape, device=device)
        logits = model(inputs).flatten(0, -2)
        labels = torch.randint(self.classes, logits.shape[:1], device=device)
        return nn.functional.cross_entropy(logits, labels)


class Gpt2(nn.Module):
    """GPT-2 small's tensors and arithmetic, without dropout."""

    def __init__(self, tokens: int, width: int = 768) -> None:
        super().__init__()
        self.tokens = nn.Embedding(tokens, width)
        self.positions = nn.Embedding(1024, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 12, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(12)
        )
        self.norm = nn.LayerNorm(width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        states = self.tokens(tokens) + self.positions.weight[:length]
        for block in self.blocks:
            states = block(states, mask, is_causal=True)
        return nn.functional.linear(self.norm(states), self.tokens.weight)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("logistic", (1, 28, 28), 10),
        Workload("mlp", (1, 28, 28), 10),
        Workload("cnn", (1, 28, 28), 10),
        Workload("gpt", (CONTEXT,), 65),
        Workload("resnet18", (3, 32, 32), 10),
        Workload("gpt2", (128,), 50257),
    )
}


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
