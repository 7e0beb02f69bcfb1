"""Compiles a job's loops once, before several processes would each do so at the same time."""

from collections.abc import Iterable

import torch

from ef21.common import compressors, kernels, packing
from ef21.common.layout import Layout


def warm_up(specs: Iterable[str], *, adaptive_step: bool = False) -> None:
    """Play a tiny round with each compressor. The compiled code stays in numba's cache on disk."""
    layout = Layout.of_shapes([(48, 48), (48, 48), (48,)])
    gradient = layout.split(torch.linspace(-1, 1, layout.size))
    momentum, estimate, x = torch.zeros(3, layout.size)
    for spec in specs:
        residual = compressors.Residual(momentum, estimate, gradient, 0.1)
        compressors.deliver(residual, compressors.create(spec, layout).compress(residual))
    (part,) = compressors.sparse_payload(torch.arange(2), torch.ones(2), 8)
    floor, codes, gaps = packing.pack(part)
    packing.unpack_codes(codes, 2, floor)
    packing.unpack_indices(gaps, 2, 2)
    kernels.all_finite(gradient)
    if adaptive_step:
        kernels.adam(x, estimate, torch.zeros_like(x), 0.1, 1, 0.9, 1, 1e-8)
    else:
        kernels.descend(x, estimate, 0.1, 1)
