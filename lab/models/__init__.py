"""The built-in models."""

import math
from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from ef21.common.errors import InputError
from ef21.common.limits import MAX_MODEL_ENTRIES
from ef21.lab.models.gpt import Gpt
from ef21.lab.models.resnet import ResNet18
from ef21.lab.models.small import Cnn, Logistic, Mlp

_ARCHITECTURES: dict[str, Callable[[tuple[int, ...], int], nn.Module]] = {
    "logistic": Logistic,
    "mlp": Mlp,
    "cnn": Cnn,
    "resnet18": ResNet18,
    "gpt": Gpt,
}


def outline(name: str, input_shape: tuple[int, ...], classes: int) -> nn.Module:
    """The model with tensors that have shapes but no memory, for `load_state_dict(assign=True)`."""
    if name not in _ARCHITECTURES:
        raise InputError(f"{name!r} is not a model that trains on data")
    with torch.device("meta"):
        model = _ARCHITECTURES[name](input_shape, classes)
    if (size := sum(tensor.numel() for tensor in model.parameters())) > MAX_MODEL_ENTRIES:
        raise InputError(
            f"{name} would have {size:,} parameters here; the limit is {MAX_MODEL_ENTRIES:,}"
        )
    return model


def build(name: str, input_shape: tuple[int, ...], classes: int, seed: int) -> nn.Module:
    """The model with weights that depend on the seed alone."""
    model = outline(name, input_shape, classes)
    generator = torch.Generator().manual_seed(seed)
    model.load_state_dict(dict(_initial_tensors(model, generator)), assign=True)
    return model


def _initial_tensors(model: nn.Module, generator: torch.Generator) -> Iterator[tuple[str, Tensor]]:
    for prefix, layer in model.named_modules():
        own = layer.named_parameters(prefix, False), layer.named_buffers(prefix, False)
        for name, outlined in chain(*own):
            tensor = torch.zeros(outlined.shape, dtype=outlined.dtype)
            if bound := _bound(layer):
                # Uniform, because torch's normal variates differ with the CPU's vector width.
                tensor.uniform_(-1, 1, generator=generator).mul_(bound)
            elif name.endswith(("weight", "running_var")) and not isinstance(layer, Logistic):
                tensor.fill_(1)
            yield name, tensor


def _bound(layer: nn.Module) -> float:
    """Torch's own scale for linear layers and convolutions, and GPT-2's 0.02 for embeddings."""
    if isinstance(layer, nn.Embedding):
        return 0.02 * math.sqrt(3)
    if isinstance(layer, nn.Linear | nn.Conv2d) and not isinstance(layer, Logistic):
        return 1 / math.sqrt(math.prod(layer.weight.shape[1:]))
    return 0
