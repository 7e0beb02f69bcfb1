from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ef21
from ef21.common import methods
from ef21.common.algorithm import pacing
from ef21.common.algorithm.excursion import Excursion
from ef21.common.algorithm.outer import Course
from ef21.common.algorithm.pacing import Pace, Timing
from ef21.common.layout import Layout
from ef21.server.core.pacer import Pacer
from ef21.server.core.roster import Member

ALIKE, UNLIKE = 1.3, 0.3
seconds = st.floats(1e-5, 100)


def excursion_of(weights):
    layout = Layout.of_shapes([weights.shape[-1:]])
    method = methods.lookup("ef21-local")(layout, lambda: torch.zeros_like(weights))
    return Excursion(method, weights), method.error


def test_a_round_by_hand():
    excursion, error = excursion_of(y := torch.tensor([10.0, 20.0]))
    y -= torch.tensor([4.0, 2.0])
    excursion.leave(0.5)
    assert error.tolist() == [2, 1]
    error[0] = 0  # Top-1 is sent.
    y -= 1  # A step during the lag.
    excursion.rejoin(torch.tensor([7.0, 19.0]), 0.5)
    assert y.tolist() == [7 - 1, 19 - 0.5 - 1]
    excursion.leave()
    assert error.tolist() == [1, 2]


@pytest.mark.parametrize(("common", "expected"), [(0.0, 1.0), (1.0, 2.5), (None, 0.0)])
def test_sketches_give_the_likeness_of_the_displacements(common, expected):
    noise = torch.randn(5, 100_000, generator=torch.Generator().manual_seed(0))
    moves = noise[:4] - noise[:4].mean(0) if common is None else noise[:4] + common * noise[4]
    excursion, _ = excursion_of(y := torch.zeros_like(moves))
    y -= moves
    measured = pacing.update_likeness(None, [0.25] * 4, list(excursion.leave()))
    assert measured == pytest.approx(expected, abs=0.2)


def test_a_round_without_a_move_says_nothing_of_the_likeness():
    assert pacing.update_likeness(0.4, [0.5, 0.5], [np.zeros(256, np.float32)] * 2) == 0.4


@pytest.mark.parametrize(
    ("timing", "likeness", "pace"),
    [
        (Timing(step=10.0, overhead=0.1, exchange=0.2), ALIKE, Pace(1, 0)),
        (Timing(step=0.01, overhead=0.002, exchange=0.115), ALIKE, Pace(16, 12)),
        (Timing(step=0.001, overhead=0.002, exchange=0.1), UNLIKE, Pace(16, 0)),
    ],
)
def test_the_fastest_pace(timing, likeness, pace):
    assert pacing.fastest(timing, likeness) == pace


@given(st.builds(Timing, seconds, seconds, seconds), st.floats(0, 4))
def test_no_pace_is_out_of_bounds_or_slower_than_a_round_every_step(timing, likeness):
    pace = pacing.fastest(timing, likeness)
    assert pace.lag / 0.75 <= pace.steps <= pacing.most_steps(likeness)
    assert pacing.cost(timing, pace, likeness) <= pacing.seconds_per_step(timing, Pace())


def test_on_unlike_data_a_rate_that_suits_the_pooled_batch_is_safe():
    job = {"task.split": "label", "rounds": 400, "step.size": 1.5, "method.uplink": "auto"}
    every, local = (ef21.simulate(job | {"method.local_steps": h}).summary for h in (1, 8))
    assert local.test_accuracy >= every.test_accuracy - 0.02 > 0.9


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method.local_steps": 0}, "local_steps"),
        ({"method.local_steps": "many"}, "local_steps"),
        ({"method.local_steps": "auto"}, "no link to time"),
        ({"method.local_steps": 4, "method.name": "ef14-sgd"}, "local_steps must be 1"),
        ({"method.local_steps": 4, "method.lag": 5}, "at least as large"),
        ({"method.local_steps": 4, "cluster.balance": True}, "cluster.balance"),
        ({"method.lag": 1}, "needs method.local_steps"),
    ],
)
def test_settings_that_cannot_hold_are_refused(settings, cause):
    with pytest.raises(ef21.InputError, match=cause):
        ef21.simulate(settings)


@pytest.mark.parametrize(("seconds", "percents"), [([2, 2, 2, 2], [50]), ([3, 1, 3, 3], [])])
def test_only_a_worker_that_is_always_slow_leaves_out_steps(seconds, percents):
    pacer, members = Pacer(), {"a": Member(1, 0), "b": Member(2, 0)}
    facts = {
        "steps": 1,
        "elastic": True,
        "arrived": 0,
        "compress_seconds": 9,
        "exchange_seconds": 0,
    }
    for slower in seconds:
        times = {"a": 1, "b": slower}
        held = {name: SimpleNamespace(compute_seconds=t, **facts) for name, t in times.items()}
        pacer.observe(held, members, 0, 0)
        pacer.choose(Course(Pace(8)))
    assert [allowance.batch_percent for allowance in pacer.allowances] == percents


def test_rounds_stay_short_once_the_sites_have_been_seen_to_differ():
    facts = {"steps": 1, "elastic": False, "compress_seconds": 0, "exchange_seconds": 1}
    held = {"a": SimpleNamespace(compute_seconds=0.001, arrived=1, **facts)}
    pacer, lengths = Pacer(), []
    for likeness in (ALIKE, UNLIKE, ALIKE):
        pacer.observe(held, {"a": Member(1, 0)}, 0, 1)
        lengths.append(pacer.choose(Course(Pace(8), likeness)).pace.steps)
    assert lengths == [512, 16, 16]
