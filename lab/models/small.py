"""The paper's logistic regression, an MLP and a small CNN."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class Logistic(nn.Linear):
    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__(input_shape[0], classes)

    def penalty(self) -> Tensor:
        """Σ x²/(1 + x²) over the weights and the bias."""
        squares = torch.cat([self.weight.flatten(), self.bias]).square()
        return (squares / (1 + squares)).sum()


class Mlp(nn.Sequential):
    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__(
            nn.Linear(input_shape[0], 256),
            nn.ReLU(),
            nn.Linear(256, 128),
            nn.ReLU(),
            nn.Linear(128, classes),
        )


class Cnn(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        channels, height, width = input_shape
        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.hidden = nn.Linear(32 * math.ceil(height / 4) * math.ceil(width / 4), 128)
        self.output = nn.Linear(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        # Torch's CPU pooling is vectorized only for channels-last activations. Pooling commutes
        # with ReLU, and leaves it a quarter of the work.
        features = images
        for convolution in (self.conv1, self.conv2):
            features = convolution(features.to(memory_format=torch.channels_last))
            features = functional.max_pool2d(features, 2, ceil_mode=True).relu()
        logits: Tensor = self.output(self.hidden(features.flatten(1)).relu())
        return logits
