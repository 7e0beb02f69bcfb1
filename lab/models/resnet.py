"""ResNet-18 (He et al., 2016) for small images: a 3×3 stem, and no pooling after it."""

from collections import OrderedDict

from torch import Tensor, nn


class ResNet18(nn.Sequential):
    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        layers["stem"] = nn.Sequential(*_convolution(input_shape[0], 64, 3, 1), nn.ReLU())
        before = 64
        for stage, width in enumerate((64, 128, 256, 512), 1):
            layers[f"stage{stage}"] = nn.Sequential(_Block(before, width), _Block(width, width))
            before = width
        layers["pool"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        layers["output"] = nn.Linear(before, classes)
        super().__init__(layers)


class _Block(nn.Module):
    """A block that widens also halves the resolution."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.residual = nn.Sequential(
            *_convolution(before, after, 3, stride), nn.ReLU(), *_convolution(after, after, 3, 1)
        )
        self.shortcut = nn.Sequential(*_convolution(before, after, 1, stride) if stride > 1 else ())

    def forward(self, features: Tensor) -> Tensor:
        total: Tensor = self.residual(features) + self.shortcut(features)
        return total.relu()


def _convolution(before: int, after: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)
