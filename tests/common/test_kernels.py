import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from arithmetic import F, added, averaged, blended, on, same_bits

from ef21.common import kernels
from ef21.common.errors import InputError
from ef21.common.kernels.backend import Residual
from ef21.common.kernels.portable import Portable
from ef21.common.kernels.self_check import proven
from ef21.common.payload import Dense, Factors, Sparse, Values

SIZE = 5003


def wide(rng, *shape):
    """Numbers from subnormal to large, with zeros of both signs."""
    exponents = np.where(rng.random(shape) < 0.7, 0, rng.integers(-155, 40, shape))
    return (rng.standard_normal(shape) * 2.0**exponents).astype(F)


def values(rng, count, dtype):
    if dtype == F:
        return Values(rng.standard_normal(count).astype(F), float(F(0.7)))
    limit = np.iinfo(dtype).max
    return Values(rng.integers(-limit, limit, count, dtype), float(F(1e-3)))


def sparse(rng, count, dtype, offset=0):
    indices = np.sort(rng.choice(SIZE - offset, count, replace=False)).astype(np.uint32)
    return Sparse(offset, indices, values(rng, count, dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, F])
def test_add_has_the_defined_bits_even_under_autocast(device, dtype):
    rng = np.random.default_rng(0)
    start = wide(rng, SIZE)
    payload = (
        sparse(rng, 900, dtype, offset=17),
        sparse(rng, 0, dtype),
        Dense(3, values(rng, SIZE - 3, dtype)),
        *(Factors(5, 35, 139, values(rng, rank * 174, dtype)) for rank in (1, 3, 4, 5, 9)),
    )
    vector = on(device, start)
    with torch.autocast(device, torch.bfloat16):
        kernels.add(vector, payload, 1 / 3)
    same_bits(vector, added(start, payload, 1 / 3))


@pytest.mark.parametrize("rank", [2, 9])
def test_add_has_the_defined_bits_for_a_wide_matrix(rank):
    rng = np.random.default_rng(7)
    start, payload = wide(rng, 11 * 2100), (Factors(0, 11, 2100, values(rng, rank * 2111, F)),)
    vector = on("cpu", start)
    kernels.add(vector, payload, 1 / 3)
    same_bits(vector, added(start, payload, 1 / 3))


@pytest.mark.parametrize(
    "part",
    [
        Dense(8, Values(np.ones(3, F))),
        Sparse(1, np.array([9], np.uint32), Values(np.ones(1, F))),
        Sparse(0, np.array([1], np.uint32), Values(np.ones(2, F))),
        Factors(0, 3, 4, Values(np.ones(7, F))),
    ],
)
def test_add_never_writes_past_the_vector(device, part):
    memory = torch.zeros(20, device=device)
    with pytest.raises((ValueError, RuntimeError)):
        kernels.add(memory[:10], (part,))
    assert not memory[10:].any()


def test_descend_has_the_defined_bits(device):
    x, direction = wide(np.random.default_rng(1), 2, SIZE)
    moved = on(device, x)
    kernels.descend(moved, on(device, direction), 0.1, 0.999)
    same_bits(moved, F(0.999) * x - F(0.1) * direction)


def test_adam_has_the_defined_bits(device):
    x, estimate, gradient, moment = wide(np.random.default_rng(2), 4, SIZE)
    moment = np.abs(moment)
    state = [on(device, vector) for vector in (x, estimate, gradient, moment)]
    kernels.adam(*state, 0.01, 0.9999, 0.999, 31.7, 1e-8)
    slope, own = (np.where(np.abs(s) < 2.0**-48, F(0), s) for s in (estimate, gradient))
    moment = averaged(moment, own * own, 0.999, F(1) - F(0.999))
    same_bits(state[3], moment)
    direction = slope / (np.sqrt(moment * F(31.7)) + F(1e-8))
    same_bits(state[0], F(0.9999) * x - F(0.01) * direction)


@pytest.mark.parametrize("rows", [(), (3,)])
@pytest.mark.parametrize("stride", [1, 2])
def test_blend_has_the_defined_bits_for_any_pieces(device, rows, stride):
    rng = np.random.default_rng(3)
    old, new = wide(rng, *rows, SIZE), wide(rng, *rows, stride * SIZE)
    target = on(device, old)
    pieces = on(device, new)[..., ::stride].split([1, 0, 4000, SIZE - 4001], dim=-1)
    kernels.blend(target, pieces, 0.1)
    same_bits(target, blended(old, new[..., ::stride], 0.1))


def test_fade_has_the_defined_bits(device):
    old = wide(np.random.default_rng(6), SIZE)
    vector = on(device, old)
    kernels.fade(vector, 0.01)
    same_bits(vector, blended(old, np.zeros(SIZE, F), 0.01))


def test_blend_refuses_a_gradient_of_another_size():
    with pytest.raises(ValueError, match="gradient of 5 entries"):
        kernels.blend(torch.zeros(4), [torch.zeros(5)], 0.1)


def test_decaying_state_reaches_zero_without_becoming_subnormal():
    momentum, moment, zero = torch.ones(1), torch.ones(1), torch.zeros(1)
    for _ in range(800):
        kernels.blend(momentum, [zero], 0.1)
        kernels.adam(torch.ones(1), momentum, momentum, moment, 0.1, 1, 0.8, 1, 1e-8)
        assert all(v == 0 or v >= np.finfo(F).tiny for v in (momentum.item(), moment.item()))
    assert momentum.item() == moment.item() == 0


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_all_finite_finds_one_bad_entry(device, bad):
    good = torch.full((3, 999), 3e38, device=device)
    assert kernels.all_finite([good[0], good[:, 5:50], good[0, :0]])
    good[2, 49] = bad
    assert not kernels.all_finite([good[0], good[:, 5:50]])


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_norm_neither_overflows_nor_vanishes(device, scale):
    vector = (np.random.default_rng(4).standard_normal(SIZE) * scale).astype(F)
    expected = np.linalg.norm(vector.astype(float))
    assert kernels.norm(on(device, vector)) == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("scale", [1, 1e30])
def test_norms_are_finite_unless_an_entry_is_not(device, scale):
    vector = (np.random.default_rng(5).standard_normal(SIZE) * scale).astype(F)
    pieces = on(device, vector).tensor_split([0, 7])
    assert np.linalg.norm(kernels.norms(pieces)) == pytest.approx(
        np.linalg.norm(vector.astype(float)), 1e-5
    )
    for bad in (np.inf, np.nan):
        pieces[-1][-1] = bad
        assert not np.isfinite(np.linalg.norm(kernels.norms(pieces)))


def test_a_gpu_that_computes_differently_is_not_trusted():
    class Sloppy(Portable):
        def descend(self, x, direction, rate, keep):
            x.copy_(F(keep) * x.double() - F(rate) * direction.double())

    class Shortsighted(Portable):
        def select(self, residual, k, threshold):
            return super().select(residual, k - 1, threshold)

    class Fused(Portable):
        def add_factors(self, out, part, codes, scale, weight):
            left, right = codes.double().split([part.rank * part.rows, part.rank * part.columns])
            product = left.view(-1, part.rows).T @ right.view(-1, part.columns)
            out += product.float().view(-1) * scale * weight

    class Forgetful(Portable):
        def right_of(self, residual, matrix, left):
            return super().right_of(Residual(residual.target), matrix, left)

    for backend in (Sloppy(), Shortsighted(), Fused(), Forgetful()):
        with pytest.raises(ArithmeticError):
            proven(backend, torch.device("cpu"))


def test_each_backend_passes_the_self_check(device):
    backend = kernels.backend_for(torch.empty(0, device=device))
    assert proven(backend, torch.device(device)) is backend
    assert device == "cpu" or type(backend).__name__ == "Cuda"


def test_a_device_without_triton_is_checked_too():
    with pytest.raises(InputError, match="meta cannot keep the same weights"):
        kernels.backend_for(torch.empty(0, device="meta"))


@pytest.mark.slow
def test_triton_kernels_compile_for_a_gpu_and_round_correctly(tmp_path):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_for_gpu.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, script, tmp_path], env=environment, check=True)
    programs = {path.stem: path.read_text() for path in tmp_path.glob("*.ptx")}
    names = {"adam", "add_product", "add_values", "descend", "project", "subtract"}
    names |= {"mark", "collect", "count_digits", "tally", "emit"}
    assert {name.partition("-")[0] for name in programs} == names
    for name, ptx in programs.items():
        assert ".ftz" not in ptx, name
        assert "approx" not in ptx, name
        if not name.startswith("project"):
            assert "fma." not in ptx, name
        # The assembler may fuse a product and a sum that do not name their rounding.
        assert not re.search(r"\b(mul|add|sub)\.f32", ptx), name
        if name.startswith("adam"):
            assert "div.rn.f32" in ptx
            assert "sqrt.rn.f32" in ptx
