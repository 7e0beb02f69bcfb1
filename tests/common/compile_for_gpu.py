"""Writes the PTX of each kernel that a round launches, for an H100, to a folder. Needs no GPU."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ef21.common.kernels.backend import Matrix, Residual, Span
from ef21.common.kernels.cuda import Cuda
from ef21.common.payload import Dense, Factors, Sparse, Values

POINTERS = {torch.float32: "*fp32", torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64"}


class Compiler(Cuda):
    launches = 0

    def launch(self, kernel, grid, *arguments):
        signature, constants = {}, {}
        for parameter, argument in zip(kernel.params, arguments, strict=True):
            name = parameter.name
            if isinstance(argument, torch.Tensor):
                signature[name] = POINTERS[argument.dtype]
            elif isinstance(argument, float):
                signature[name] = "fp32"
            # As at a launch, an integer 1 becomes a constant.
            elif (
                parameter.is_constexpr
                or argument is None
                or (argument == 1 and not parameter.do_not_specialize)
            ):
                signature[name], constants[name] = "constexpr", argument
            else:
                signature[name] = "i32" if argument < 2**31 else "i64"
        source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32)
        program = triton.compile(source, target, self.options)
        self.launches += 1
        Path(sys.argv[1], f"{kernel.__name__}-{self.launches}.ptx").write_text(program.asm["ptx"])


if __name__ == "__main__":
    backend, (x, g, m) = Compiler(), torch.zeros(3, 64 * 48)
    codes = Values(np.ones(2 * (64 + 48), np.int16))
    indices = np.arange(len(codes.codes), dtype=np.uint32)
    payload = (Dense(0, codes), Sparse(0, indices, codes), Factors(0, 64, 48, codes))
    backend.add(x, [(0.5, payload)])
    backend.descend(x, g, 0.1, 0.9)
    backend.adam(x, g, g, m, 0.1, 0.9, 0.9, 2.0, 1e-8)
    backend.blend(x, g, 0.1)
    backend.read(Residual(x, g), [Span(0, 48)])
    # Nothing runs, so the counts that it reads back are whatever was in memory.
    with mock.patch.object(torch.Tensor, "tolist", return_value=[0, 0]):
        backend.select(Residual(x, g, [m], 0.1), 5, 1)
    matrix = Matrix(Span(0, len(x)), np.zeros((2, 64), "f"), np.zeros((2, 48), "f"))
    backend.multiply(Residual(x, g, [m], 0.1), [matrix])
    backend.multiply_transposed(Residual(x), [matrix])
