"""The CPU's tiles and threads, which only a large model meets, shrunk to fit a small one."""

import multiprocessing
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from arithmetic import F, added, on, same_bits

from ef21.common import compressors, kernels
from ef21.common.algorithm.replica import Change, Replica
from ef21.common.compressors import Residual, Setup
from ef21.common.compressors.lowrank import Factorizer
from ef21.common.errors import Diverged
from ef21.common.kernels import portable, sweep, threads
from ef21.common.kernels.backend import Matrix, Span
from ef21.common.layout import Layout, Slot
from ef21.common.payload import Dense, Factors, Sparse, Values
from ef21.common.settings.job import StepSettings

SHAPES = [(13, 1700), (7,), (310, 70), (0,), (40, 50)]
LAYOUT = Layout(
    tuple(
        Slot(slot.name, slot.shape, slot.offset, group=index // 3)
        for index, slot in enumerate(Layout.of_shapes(SHAPES).slots)
    )
)


@pytest.fixture(autouse=True)
def use_threads(monkeypatch):
    monkeypatch.setattr(sweep, "TILE", 500)
    monkeypatch.setattr(threads, "LEAST_WORK", 1000)

    def use(count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)

    use(3)
    return use


def codes(rng, count, peak):
    numbers = rng.integers(-peak, peak + 1, count, np.int16) if peak else rng.random(count, F) - 0.5
    return Values(numbers, float(F(-1e-3)))


def message(rng, peak):
    """Parts that overlap, and that cut across tensors and one another's rows."""
    table = Factors(LAYOUT.slots[2].offset, 310, 70, codes(rng, 5 * 380, peak))
    table.values.codes[: 5 * 310].reshape(5, -1)[:, rng.random(310) < 0.9] = 0
    indices = np.sort(rng.choice(LAYOUT.size - 2000, 900, replace=False)).astype(np.uint32)
    return (
        Factors(0, 13, 1700, codes(rng, 9 * 1713, peak)),
        Sparse(11, indices, codes(rng, 900, peak)),
        table,
        Dense(20_000, codes(rng, 3001, peak)),
        Factors(333, 257, 101, codes(rng, 2 * 358, peak)),
    )


@pytest.mark.parametrize("peak", [7, 255, 32767, None])
def test_many_messages_are_added_with_the_defined_bits(peak):
    rng = np.random.default_rng(0)
    expected = rng.standard_normal(LAYOUT.size, F) * (rng.random(LAYOUT.size) < 0.5)
    terms = [(0.3, message(rng, peak)), (0.1, message(rng, 3)[1:2]), (-0.7, message(rng, peak))]
    vector = on("cpu", expected)
    kernels.add_terms(vector, iter(terms))
    for weight, payload in terms:
        expected = added(expected, payload, weight)
    same_bits(vector, expected)


def test_parts_that_all_overlap_take_work_in_proportion_to_their_number(monkeypatch):
    ends, calls, add_part = np.uint32([0, 30_000]), [], sweep.add_part
    monkeypatch.setattr(sweep, "add_part", lambda *given: calls.append(add_part(*given)))
    payload = tuple(Sparse(offset, ends, Values(np.ones(2, F))) for offset in range(500))
    vector = torch.zeros(LAYOUT.size)
    kernels.add(vector, payload)
    assert (vector.sum(), len(calls)) == (1000, 500)


def test_a_part_past_the_end_is_refused():
    with pytest.raises(ValueError, match="do not match"):
        kernels.add(torch.zeros(9999), (Factors(0, 100, 100, Values(np.ones(200, F))),))


def test_the_largest_sum_of_small_codes_is_exact():
    payload = (Factors(0, 256, 256, Values(np.full(256 * 512, 255, np.int16))),)
    vector = torch.zeros(256 * 256)
    kernels.add(vector, payload)
    assert vector.unique().tolist() == [256 * 255 * 255]


@pytest.mark.parametrize("fade", [0.0, 0.03])
@pytest.mark.parametrize("rule", ["sgd", "nesterov", "adam", "adamw"])
def test_a_replica_has_a_plain_ones_bits_at_any_thread_count(rule, fade, use_threads, monkeypatch):
    def play():
        rng = np.random.default_rng(1)
        x = on("cpu", rng.standard_normal(LAYOUT.size, F))
        replica = Replica(LAYOUT, StepSettings(rule=rule, fade=fade), x)
        for number in range(1, 5):
            change = Change(((0.5, message(rng, 7)), (1.0, message(rng, None))), number == 3)
            step = replica.plan(change, number, [0.1, 0.2], [0.01, 0.0], 0.1)
            step.idle = [1, 4] if number == 2 else []
            replica.advance(change, step)
        return replica.vectors()

    several = play()
    use_threads(1)
    one = play()
    monkeypatch.setattr(kernels, "_CPU", portable.Portable())
    for name, vector in play().items():
        same_bits(several[name], vector.numpy())
        same_bits(one[name], vector.numpy())


@pytest.mark.parametrize(("rank", "coarse"), [(1, False), (7, False), (62, False), (62, True)])
@pytest.mark.parametrize(("rows", "columns"), [(5, 3), (13, 1700), (310, 70)])
def test_products_are_those_of_numpy(rows, columns, rank, coarse):
    rng = np.random.default_rng(2)
    target, estimate, gradient = rng.standard_normal((3, rows * columns), F)
    left, right = np.full((rank, rows), np.nan, F), rng.standard_normal((rank, columns), F)
    residual = Residual(on("cpu", target), on("cpu", estimate), [on("cpu", gradient)], 0.25)
    matrix = (0.75 * target.astype(float) + 0.25 * gradient - estimate).reshape(rows, columns)
    backend, matrices = (
        kernels.backend_for(residual.target),
        [Matrix(Span(0, matrix.size), left, right, coarse)],
    )
    tolerance = 0.02 if coarse else 1e-5
    backend.multiply(residual, matrices)
    np.testing.assert_allclose(left, right @ matrix.T, atol=tolerance * np.abs(left).max())
    left[:, ::3] = 0
    backend.multiply_transposed(residual, matrices)
    np.testing.assert_allclose(right, left @ matrix, atol=tolerance * np.abs(right).max())


@pytest.mark.parametrize("spec", ["auto", "lowrank:3", "topk:15%"])
def test_a_message_is_the_same_at_any_thread_count(spec, use_threads):
    def play(count):
        use_threads(count)
        rng, compressor = (
            np.random.default_rng(3),
            compressors.create(spec, LAYOUT, adaptive_step=True),
        )
        target, estimate = torch.zeros(2, LAYOUT.size)
        for _ in range(3):
            gradient = LAYOUT.split(on("cpu", rng.standard_normal(LAYOUT.size, F)))
            residual = Residual(target, estimate, gradient, 0.1)
            error = compressors.deliver(residual, compressor.compress(residual), measure=True)
            kernels.fade(estimate, 0.03)
        return estimate, (error, kernels.norms(gradient))

    (one, figures), *others = map(play, (1, 2, 16))
    assert 0 < figures[0] < 1
    for estimate, their_figures in others:
        same_bits(estimate, one.numpy())
        assert their_figures == figures


@pytest.mark.parametrize("bad", [0x7F800000, 0x7FFFFFFF, -1])
def test_coarse_products_notice_what_is_not_finite(bad):
    target = torch.ones(100 * 100)
    target.view(torch.int32)[4321] = bad
    with pytest.raises(Diverged):
        compressors.create("lowrank:20", Layout.of_shapes([(100, 100)])).compress(Residual(target))


def test_a_residual_of_rank_one_is_sent_by_two_power_steps_of_high_rank():
    target = torch.ones(500 * 500)
    factorizer = Factorizer(Setup(Layout.of_shapes([(500, 500)]), value_bits=32), {0: 120}, 2)
    residual = Residual(target)
    assert compressors.deliver(residual, factorizer.compress(residual), measure=True) < 1e-9


def test_every_stretch_is_checked_and_measured():
    pieces = [torch.ones(2500), torch.ones(0), torch.ones(4900)]
    assert kernels.norms(pieces) == [50, 0, 70]
    assert kernels.all_finite(pieces)
    pieces[2][-1] = np.inf
    assert not kernels.all_finite(pieces)


@pytest.mark.slow
def test_all_of_this_holds_on_a_processor_with_narrow_vectors():
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-m", "not slow"]
    subprocess.run(command, env=environment, check=True)


def meet():
    barrier = threading.Barrier(3, timeout=30)
    assert sorted(threads.each(lambda _: barrier.wait(), range(3), 10_000)) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_work_at_once_and_after_a_fork():
    meet()
    child = multiprocessing.get_context("fork").Process(target=meet)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_threads_failure_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.each(lambda number: 1 / number, range(-50, 50), 10_000)


def test_the_caller_does_it_all_where_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert threads.each(abs, [-1, -2, -3], 10_000) == [1, 2, 3]
