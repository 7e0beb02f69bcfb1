import pytest
from fault_simulation import FAULTS, simulate

from ef21.common import compressors
from ef21.common.algorithm.aggregator import Aggregator
from ef21.common.methods.classic import ErrorFeedback
from ef21.server.core import catch_up
from ef21.server.core.catch_up import missing_spans
from ef21.server.core.membership import Membership
from ef21.server.core.recovery import Recovery
from ef21.worker.core.contributor import Contributor


def test_the_invariants_hold_under_random_faults():
    fired = simulate(range(300))
    outcomes = ("replay", "discard", "mend", "refuse", "resend", "ended level")
    assert all(fired[event] >= 20 for event in (*FAULTS, *outcomes)), fired


def test_they_hold_under_local_steps_too():
    fired = simulate(range(150), local=True)
    outcomes = ("replay", "discard", "refuse", "resend", "ended level")
    assert all(fired[event] >= 10 for event in (*FAULTS, *outcomes)), fired


@pytest.mark.parametrize(
    ("owner", "name", "caught"),
    [(ErrorFeedback, "rebase", "lost or repeated"), (compressors, "deliver", "master lost")],
)
def test_the_simulation_catches_local_steps_that_go_astray(monkeypatch, owner, name, caught):
    monkeypatch.setattr(owner, name, lambda *_: None)
    with pytest.raises(AssertionError, match=caught):
        simulate(range(150), local=True)


def whatever_it_has_sent(_membership, _peer, member):
    return member.status != "retired"


def without_the_second_moment(*arguments, **keywords):
    return [span for span in missing_spans(*arguments, **keywords) if span.key != "second_moment"]


@pytest.mark.parametrize(
    ("owner", "name", "broken", "caught"),
    [
        (Aggregator, "rebase", lambda *_: None, "not the mean"),
        (Membership, "_continues", whatever_it_has_sent, "not the mean|out of order|predates"),
        (catch_up, "missing_spans", without_the_second_moment, "replicas differ"),
        (Contributor, "owes_again", False, "played a round twice"),
        (Recovery, "finished", lambda self, _: len(self._peers) > 1, "was lost"),
    ],
)
def test_the_simulation_catches_a_broken_master(monkeypatch, owner, name, broken, caught):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=caught):
        simulate(range(300))
