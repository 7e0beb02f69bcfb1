"""One worker's side of each method, in R² with η = γ = ½, against steps derived by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ef21.common import compressors, kernels, methods
from ef21.common.compressors import Residual
from ef21.common.errors import InputError
from ef21.common.layout import Layout
from ef21.common.methods import Observation
from ef21.common.methods.channel import Outbox

NETWORKED = [name for name in methods.names() if not methods.lookup(name).simulator_only]


class Worker:
    def __init__(self, name, uplink=None, shapes=((), (1,)), bits=32):
        self.layout = Layout.of_shapes(shapes)
        self.method = methods.lookup(name)(self.layout, lambda: torch.zeros(self.layout.size))
        uplink = uplink or ("topk:1" if self.method.compresses else "dense")
        self.outbox = Outbox(compressors.create(uplink, self.layout, value_bits=bits))

    def send(self, gradient, previous=None, exact=None, *, start=False, step_size=0.5):
        gradient, previous, exact = (
            None if vector is None else self.layout.split(torch.tensor(vector, dtype=torch.float32))
            for vector in (gradient, previous or gradient, exact)
        )
        play = self.method.start if start else self.method.update
        play(Observation(gradient, 0.5, step_size, previous, exact), self.outbox)
        self.payload = self.outbox.take()
        message = torch.zeros(self.layout.size)
        kernels.add(message, self.payload)
        return message.tolist()


# The gradients are s = (4, 2) and then (0, 6). At the old x, the second batch gives (2, 2).
# The exact gradients are (1, 1) and then (1, 2).
TWO_STEPS = {
    # s − g = (4, 2), then (0, 6) − (4, 0).
    "ef21-sgd": ([4, 0], [0, 6]),
    # v = (2, 1), then (1, 3.5), less g = (2, 0).
    "ef21-sgdm": ([2, 0], [0, 3.5]),
    # u = (1, 0.5), then ½·(1, 0.5) + ½·(1, 3.5) = (1, 2), less g = (1, 0).
    "ef21-sgd2m": ([1, 0], [0, 2]),
    # The threshold 3 meets (v − g)/γ = (4, 2), then (−2, 7). Without γ, nothing would pass first.
    "ef21-sgdm-abs": ([2, 0], [0, 3.5]),
    # w = (2, 1), then (0, 6) + ½·((2, 1) − (2, 2)) = (0, 5.5), less g = (2, 0).
    "ef21-storm": ([2, 0], [0, 5.5]),
    # p = (2, 1), leaving e = (0, 1). Then p = (0, 1) + (0, 3).
    "ef14-sgd": ([2, 0], [0, 4]),
    # R = 2 messages carry all of p.
    "neolithic": ([4, 2], [0, 6]),
    "sgd": ([4, 2], [0, 6]),
    # The changes in v.
    "sgdm": ([2, 1], [-1, 2.5]),
    # (1, 1) + C(3, 1), then (1, 2) + C(−1, 4).
    "ef21-sgd-ideal": ([4, 1], [1, 6]),
    # The same, with the noise halved.
    "ef21-sgdm-ideal": ([2.5, 1], [1, 4]),
}


@pytest.mark.parametrize("name", TWO_STEPS)
def test_two_steps_derived_by_hand(name):
    worker = Worker(name, "threshold:3" if name.endswith("-abs") else None)
    first = worker.send([4, 2], exact=[1, 1])
    assert (first, worker.send([0, 6], [2, 2], [1, 2])) == TWO_STEPS[name]


class TwoPeers:
    """Top-1 for each row, written naively."""

    def send(self, residual, unit=1.0, *, last=False):
        for target, estimate in zip(residual.target, residual.estimate, strict=True):
            largest = (target - estimate).abs().argmax()
            estimate[largest] = target[largest]
        return 1


def test_two_steps_of_beer_derived_by_hand():
    beer = methods.lookup("beer")(Layout.of_shapes([(2,)]), lambda: torch.zeros(2, 2))
    beer.update(Observation([torch.tensor([[4.0, 2], [0, 2]])], 0.5, 0.5), TwoPeers())
    assert beer.displacement.tolist() == [[-2, -1], [0, -1]]
    # Now g = (4, 0) and (0, 2), h = (−2, 0) and (0, −1), and ρ = ½.
    beer.update(Observation([torch.tensor([[0.0, 6], [2, 0]])], 0.5, 0.5), TwoPeers())
    assert beer.tracker.tolist() == [[-1, 6.5], [3, -0.5]]
    assert beer.displacement.tolist() == [[-1, -4.5], [-2, -0.5]]


def test_every_method_has_a_derivation():
    built_in = {n for n in methods.names() if methods.lookup(n).__module__.startswith("ef21.")}
    assert built_in == {*TWO_STEPS, "beer", "ef21-local"}


@pytest.mark.parametrize(
    ("name", "second"),
    # From v = u = w = g = (4, 2): v = (2, 4), u = (3, 3) and w = (1, 6).
    [
        ("ef21-sgd", [-4, 0]),
        ("ef21-sgdm", [-2, 0]),
        ("ef21-sgd2m", [-1, 0]),
        ("ef21-storm", [0, 4]),
    ],
)
def test_a_dense_start_sets_every_vector_to_the_gradient(name, second):
    worker = Worker(name)
    assert worker.send([4, 2], start=True) == [4, 2]
    assert worker.send([0, 6], [2, 2]) == second


@pytest.mark.parametrize("name", NETWORKED)
def test_a_skipped_first_batch_sends_nothing(name):
    assert Worker(name).send(None, start=True) == [0, 0]


@pytest.mark.parametrize(
    ("name", "owed"),
    [("ef21-sgd", 2), ("ef21-sgdm", 1), ("ef21-sgd2m", 0.5), ("ef21-storm", 1), ("ef14-sgd", 1)],
)
def test_a_skipped_batch_sends_only_what_is_owed(name, owed):
    worker = Worker(name)
    worker.send([4, 2])
    assert [worker.send(None), worker.send(None)] == [[0, owed], [0, 0]]


small = st.lists(st.integers(-8, 8), min_size=2, max_size=2)


@given(st.sampled_from(NETWORKED), st.lists(small, min_size=1, max_size=3), small)
def test_a_rebase_loses_nothing_of_a_discarded_update(name, gradients, shared):
    steady, rebased = Worker(name), Worker(name)
    expected = torch.tensor([steady.send(g) for g in [*gradients, None, None]]).sum(0)
    applied = [rebased.send(gradient) for gradient in gradients][:-1]
    rebased.method.rebase(torch.tensor(shared, dtype=torch.float32), rebased.payload)
    # The master's g restarts from ĝ. A method without one keeps the steps that it has taken.
    kept = [shared] if "estimate" in rebased.method.state else applied
    assert torch.tensor([*kept, rebased.send(None), rebased.send(None)]).sum(0).equal(expected)


@pytest.mark.parametrize("step_size", [0.0, 1e-42])
def test_a_vanishing_step_sends_nothing_and_keeps_the_momentum(step_size):
    worker = Worker("ef21-sgdm-abs", "threshold:1")
    assert worker.send([4, 2], step_size=step_size) == [0, 0]
    assert worker.send(None) == [2, 1]


def test_neolithic_sends_d_over_k_messages():
    worker = Worker("neolithic", "topk:2", shapes=[(5,)])
    assert worker.send([1, 5, 2, 4, 3]) == [1, 5, 2, 4, 3]
    assert [part.indices.tolist() for part in worker.payload] == [[1, 3], [2, 4], [0]]


def test_neolithic_stays_within_the_wire_limit_when_an_outlier_hides_k():
    worker = Worker("neolithic", "topk:50%", shapes=[(64,)], bits=4)
    worker.send([1e6, *torch.linspace(1, 2, 63).tolist()])
    assert len(worker.payload[0].indices) == 1
    assert sum(len(part.indices) for part in worker.payload) <= 3 * 64


def test_a_patient_outbox_delivers_every_last_message_but_only_when_it_must():
    outbox = Outbox(compressors.create("dense", Layout.of_shapes([(3,)])), patient=True)
    first, second = (compressors.Residual(torch.ones(3), torch.zeros(3)) for _ in range(2))
    outbox.send(first, last=True)
    outbox.send(second, last=True)
    assert (first.estimate.tolist(), second.estimate.tolist()) == ([1] * 3, [0] * 3)
    outbox.deliver()
    outbox.deliver()
    assert second.estimate.tolist() == [1] * 3


def test_the_outbox_measures_one_round_over_all_its_messages():
    outbox = Outbox(compressors.create("topk:1", Layout.of_shapes([(3,)]), value_bits=32))
    owed = torch.tensor([1.0, 2, 2])
    outbox.measure = True
    outbox.send(Residual(owed))
    assert outbox.error == pytest.approx(5 / 9)
    outbox.send(Residual(owed))
    assert len(outbox.take()) == 2
    outbox.send(Residual(owed))
    assert (outbox.measure, outbox.error) == (False, pytest.approx(1 / 9))


def test_a_whole_vector_is_copied_into_its_payload():
    worker = Worker("ef21-sgdm")
    worker.send([4, 2], start=True)
    first = worker.payload
    worker.send([0, 6])
    assert first[0].values.codes.tolist() == [4, 2]


@pytest.mark.parametrize(
    ("name", "hint"), [("EF21_SGDM", "did you mean ef21-sgdm"), ("adam", "are ef21-sgdm, ef21-sgd")]
)
def test_an_unknown_method_gets_a_hint(name, hint):
    with pytest.raises(InputError, match=hint):
        methods.lookup(name)


@pytest.mark.parametrize(
    ("name", "candidate", "cause"),
    [
        ("sgd", methods.lookup("sgdm"), "already a method"),
        ("mine", dict, "subclass of Method"),
        ("mine", methods.Method, "must define rebase and update"),
    ],
)
def test_registration_refuses(name, candidate, cause):
    with pytest.raises(InputError, match=cause):
        methods.register(name)(candidate)
