"""Two courses on text, under AdamW. Each site holds out the last tenth of its text."""

import sysconfig
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import vector_to_parameters

from benchmarks.courses.base import Course
from benchmarks.courses.small_transformer import CHARACTERS, CONTEXT, SmallTransformer
from ef21.common.settings.job import StepSettings

_SOURCE_CHARACTERS = 1_600_000
_SCORED_AT_ONCE = 1024
"""Tokens. distilgpt2 has 200 kB of logits for each."""


class TextCourse(Course):
    context: ClassVar[int]
    rate: ClassVar[float]
    pooled_steps: ClassVar[int]
    """The target is the loss after this many steps on all sites' batches together."""
    slack: ClassVar[float] = 0.0
    """The share by which a contestant's loss may exceed that."""
    scored_windows: ClassVar[int]
    """Of each site's held-out text, evenly spaced."""

    def __init__(self, data: tuple[Path, ...], seed: int) -> None:
        super().__init__(data, seed)
        if len(data) not in (0, 1, self.workers):
            raise ValueError(f"{self.name} takes one text, or one for each of {self.workers} sites")
        texts = [self.encode(path.read_text("utf-8")) for path in data] or [self.default_text()]
        parts = texts if len(texts) > 1 else texts[0].tensor_split(self.workers)
        self.tokens = [part.clone() for part in parts]
        if min(map(len, parts)) // 10 <= self.context:
            raise ValueError(f"each site needs at least {10 * (self.context + 1)} tokens of text")

    @abstractmethod
    def encode(self, text: str) -> Tensor: ...

    @abstractmethod
    def model(self) -> nn.Module: ...

    def default_text(self) -> Tensor:
        raise ValueError(f"{self.name} needs a text: give --data")

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return model(inputs)

    def site(self, index: int) -> "Reader":
        return Reader(self, index, self.model())

    def score(self, weights: Tensor) -> float:
        """The cross-entropy."""
        vector_to_parameters(weights, (model := self.model()).parameters())
        return fmean(Reader(self, index, model).held_out_loss() for index in range(self.workers))


class Reader:
    """A site that draws windows from its text."""

    def __init__(self, course: TextCourse, index: int, model: nn.Module) -> None:
        self.model, self._course, self._index = model, course, index
        tokens = course.tokens[index]
        parts = tokens.tensor_split([len(tokens) - len(tokens) // 10])
        self._train, self._held_out = (part.unfold(0, course.context + 1, 1) for part in parts)

    def batch(self, done: int, size: int) -> tuple[Tensor, Tensor]:
        generator = np.random.default_rng([self._course.seed, self._index, done])
        windows = self._train[generator.integers(len(self._train), size=size)].long()
        return windows[:, :-1], windows[:, 1:]

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        logits = self._course.logits(self.model, inputs)
        return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    @torch.no_grad()
    def held_out_loss(self) -> float:
        starts = torch.linspace(0, len(self._held_out) - 1, self._course.scored_windows).long()
        batches = self._held_out[starts].long().split(_SCORED_AT_ONCE // self._course.context)
        return fmean(self.loss(windows[:, :-1], windows[:, 1:]).item() for windows in batches)


class Transformer(TextCourse):
    """A small transformer from scratch, by default on this Python's standard library."""

    name = "transformer"
    workers = 4
    batch = 8
    context = CONTEXT
    rate = 6e-3
    schedule = StepSettings(schedule="linear", warmup=50)
    pooled_steps = 1200
    scored_windows = 512
    links = ("20+50",)
    field = ("ef21:auto", "ef21:1", "diloco:128", "diloco:256", "ddp:8+fp16")
    gain_per_doubling = -0.17
    lengthening = 1.05

    def default_text(self) -> Tensor:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        source = "".join(module.read_text("utf-8") for module in modules)
        return self.encode(source[:_SOURCE_CHARACTERS])

    def encode(self, text: str) -> Tensor:
        """The 95 printable characters of ASCII, and one token for line ends and all others."""
        codes = torch.tensor(list(text.encode("ascii", "replace")), dtype=torch.int16) - 31
        return codes.clamp(0, CHARACTERS) % CHARACTERS

    def model(self) -> nn.Module:
        torch.manual_seed(self.seed)
        return SmallTransformer()

    def optimizer(self, model: nn.Module, rate: float) -> torch.optim.AdamW:
        return torch.optim.AdamW(model.parameters(), rate, (0.9, 0.99), weight_decay=0, fused=True)


class DistilGpt2(TextCourse):
    """A short fine-tune under bfloat16 autocast, without dropout."""

    name = "distilgpt2"
    workers = 2
    batch = 4
    context = 64
    rate = 2e-4
    schedule = StepSettings(schedule="linear", warmup=8)
    pooled_steps = 96
    slack = 0.01
    scored_windows = 32
    links = ("20+50", "2+50")
    field = ("ef21:auto", "diloco:all", "ddp+fp16")
    gain_per_doubling = -0.13
    lengthening = 1.1

    @cached_property
    def _folder(self) -> Path:
        """Found once, before the workers start, since their network has no way out."""
        from huggingface_hub import hf_hub_download

        names = ("config.json", "tokenizer.json", "model.safetensors")
        paths = [hf_hub_download("distilbert/distilgpt2", name) for name in names]
        return Path(paths[0]).parent

    def encode(self, text: str) -> Tensor:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        return torch.tensor(tokenizer.encode(text).ids, dtype=torch.int32)

    def model(self) -> nn.Module:
        from transformers import GPT2LMHeadModel, logging

        logging.disable_progress_bar()
        return GPT2LMHeadModel.from_pretrained(self._folder, use_cache=False)

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return model(inputs).logits

    def optimizer(self, model: nn.Module, rate: float) -> torch.optim.AdamW:
        return torch.optim.AdamW(model.parameters(), rate, fused=True)

    def starting_weights(self) -> Path:
        return self._folder / "model.safetensors"
