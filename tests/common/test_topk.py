import numpy as np
import pytest
import torch
from arithmetic import F, blended, on, same_bits
from hypothesis import given
from hypothesis import strategies as st

from ef21.common import compressors, kernels
from ef21.common.compressors import Residual
from ef21.common.layout import Layout

SIZE = 4500


def top_k(vector, k):
    kept = np.argsort(-np.abs(vector), kind="stable")[:k]
    return np.sort(kept[vector[kept] != 0])


def check(payload, vector, k):
    expected = top_k(vector, k)
    assert len(payload) == bool(len(expected))
    for part in payload:
        np.testing.assert_array_equal(part.indices, expected)
        same_bits(part.values.floats(), vector[expected])


def create(k, *sizes):
    return compressors.create(f"topk:{k}", Layout.of_shapes((n,) for n in sizes), value_bits=32)


def hard_inputs():
    """In an order that makes each round's guess wrong for the next."""
    rng, places = np.random.default_rng(0), np.arange(SIZE)
    yield rng.standard_normal(SIZE) * 1e6
    yield places + 1
    yield -1 / (places + 1)
    yield np.ones(SIZE)
    yield np.where(places % 64 == 63, 1e20, 1e-20)
    yield np.zeros(SIZE)
    yield np.where(places > SIZE - 4, -1, 0)
    yield rng.integers(-2, 3, SIZE)
    yield rng.standard_normal(SIZE) * 1e-42


@pytest.mark.parametrize("k", [1, 150, SIZE])
def test_is_exact_whatever_the_last_round_suggested(device, k):
    compressor = create(k, SIZE)
    for vector in hard_inputs():
        vector = vector.astype(F)
        check(compressor.compress(Residual(on(device, vector))), vector, k)


def test_updates_the_momentum_once_even_when_it_must_look_again(device):
    rng, sizes = np.random.default_rng(1), [3000, 0, 1, 1499]
    compressor = create(45, *sizes)
    momentum, estimate = np.zeros(SIZE, F), rng.standard_normal(SIZE).astype(F)
    target, shared = on(device, momentum), on(device, estimate)
    for scale in (1e3, 1e3, 1, 1e-3, 1e5):
        gradient = (rng.standard_normal(SIZE) * scale).astype(F)
        residual = Residual(target, shared, on(device, gradient).split(sizes), 0.95)
        payload = compressor.compress(residual)
        momentum = blended(momentum, gradient, 0.95)
        same_bits(target, momentum)
        same_bits(shared, estimate)
        check(payload, momentum - estimate, 45)


@pytest.mark.parametrize("seed", range(8))
def test_selection_reports_its_cutoff_among_many_ties(device, seed):
    rng = np.random.default_rng(seed)
    levels = 2 ** rng.integers(1, 12)
    vector = (rng.integers(-levels, levels, 7000) * rng.choice([1, 0.37])).astype(F)
    k, least = int(rng.integers(1, 7000)), F(rng.uniform(0.1, levels / 4))
    residual = Residual(on(device, vector))
    found = kernels.backend_for(residual.target).select(residual, k, int(least.view(np.int32)))
    expected = top_k(np.where(np.abs(vector) >= least, vector, 0), k)
    np.testing.assert_array_equal(found.indices, expected)
    same_bits(found.values, vector[expected])
    assert found.cutoff == (len(expected) == k) * np.abs(vector[expected]).min().view(np.int32)


@given(st.integers(1, 3000), st.integers(1, 400), st.integers(0, 12), st.integers(0, 99))
def test_matches_a_stable_sort(size, k, variety, seed):
    rng, compressor = np.random.default_rng(seed), create(k, size)
    for _ in range(3):
        vector = (rng.integers(-(2**variety), 2**variety + 1, size) * rng.random()).astype(F)
        vector = vector[np.argsort(np.abs(vector))] if seed % 2 else vector
        check(compressor.compress(Residual(torch.from_numpy(vector))), vector, k)


@pytest.mark.parametrize(
    ("argument", "size", "count"),
    [("1%", 7850, 78), ("29%", 100, 29), ("1e-3%", 50, 1), ("100%", 7, 7), ("10", 3, 3)],
)
def test_count(argument, size, count):
    assert create(argument, size).count == count


def test_a_value_that_rounds_to_zero_is_not_sent():
    compressor = compressors.create("topk:3", Layout.of_shapes([(4,)]))
    (part,) = compressor.compress(Residual(torch.tensor([1e-4, 0, -127, 1])))
    assert (part.indices.tolist(), part.values.floats().tolist()) == ([2, 3], [-127, 1])


def test_a_steady_run_seldom_needs_a_second_pass(monkeypatch):
    backend, passes = kernels.backend_for(torch.zeros(1)), []
    select = backend.select
    monkeypatch.setattr(backend, "select", lambda *given: passes.append(1) or select(*given))
    torch.manual_seed(0)
    compressor, (momentum, estimate) = create("1%", 20_000), torch.zeros(2, 20_000)
    for _ in range(100):
        residual = Residual(momentum, estimate, [torch.randn(20_000)], 0.1)
        compressors.deliver(residual, compressor.compress(residual))
    assert 100 <= len(passes) <= 105
