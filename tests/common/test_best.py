import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ef21.common import compressors
from ef21.common.compressors import Residual
from ef21.common.layout import Layout
from ef21.common.packing import packed_size
from ef21.common.payload import Dense, Factors, Sparse

LAYOUT = Layout.of_shapes([(128, 96), (10,), (0,), (128, 96)])


def low_rank_then_spiky(seed):
    generator = torch.Generator().manual_seed(seed)
    left, right, noise = (torch.randn(s, generator=generator) for s in ((128, 6), (6, 96), 12298))
    return torch.cat([(left @ right).flatten(), noise**5])


def test_each_tensor_goes_as_what_takes_more_of_it():
    error = low_rank_then_spiky(0)
    before, best = error.clone(), compressors.create("best:0.75", LAYOUT)
    payload = best.compress(residual := Residual(error))
    assert [(type(part), part.offset) for part in payload] == [
        (Dense, 12288),
        (Factors, 0),
        (Sparse, 12298),
    ]
    compressors.deliver(residual, payload)
    for left, whole in zip(LAYOUT.split(error), LAYOUT.split(before), strict=True):
        assert left.square().sum() <= 0.1 * whole.square().sum()


def test_a_loser_gets_another_chance():
    best, kinds = compressors.create("best:0.75", LAYOUT), []
    for seed in range(3):
        error = low_rank_then_spiky(seed)
        payload = best.compress(Residual(error.flip(0) if seed else error))
        kinds.append(type(payload[1]))
    assert kinds == [Factors, Factors, Sparse]


@pytest.mark.parametrize("bits", [0.25, 0.75, 1.5])
def test_noise_takes_about_the_stated_bits(bits):
    error = torch.randn(LAYOUT.size, generator=torch.Generator().manual_seed(0))
    payload = compressors.create(f"best:{bits}", LAYOUT).compress(Residual(error))
    assert 8 * packed_size(payload) / LAYOUT.size == pytest.approx(bits, rel=0.15)


def test_its_state_continues_with_the_same_bits():
    first, second = (compressors.create("best:0.75", LAYOUT) for _ in range(2))
    first.compress(Residual(low_rank_then_spiky(0)))
    second.load_state(first.state())
    errors = [low_rank_then_spiky(1).flip(0) for _ in range(2)]
    for best, error in zip((first, second), errors, strict=True):
        compressors.deliver(Residual(error), best.compress(Residual(error)))
    assert torch.equal(*errors)


@given(st.integers(0, 1000), st.sampled_from([1, 3, 7]))
def test_two_bit_values_are_never_clipped(seed, tail):
    numbers = np.random.default_rng(seed).standard_normal(500, np.float32) ** tail
    values = compressors.quantize(numbers, 2)
    assert values.scale == pytest.approx(np.sqrt(np.square(numbers).mean()), rel=1e-5)
    assert np.abs(values.floats() - numbers).max() <= 0.501 * values.scale
