import math

import pytest

from ef21.common.errors import Diverged, InputError
from ef21.common.settings.resolve import resolve
from ef21.lab import problems, theory, tuning
from ef21.lab.simulator.simulation import Point
from ef21.lab.simulator.traffic import Cost


def job_with(**settings):
    base = {"task.model": "quadratic", "task.dimension": 10, "rounds": 100}
    return resolve(base | {k.replace("_", "."): v for k, v in settings.items()}, built_in=True)


def landscape(score, metric="grad_norm_sq"):
    """Stands for a run that ends at score(log₂ γ, η), from f = 100. None means divergence."""

    def run(job):
        value = score(math.log2(job.step.size), job.method.eta)
        ends = [(0, 100.0), (100, value)] if value is not None else [(0, 100.0)]
        curve = [Point(Cost(r, 0, 0, 0), {"objective": v, metric: v}, []) for r, v in ends]
        return tuning.Trial(job, curve, value is None, metric)

    return run


@pytest.mark.parametrize("start", [0.0, 1e-9, 0.4, 1e9])
@pytest.mark.parametrize("best", [-20, -7, 1])
def test_the_search_finds_the_best_power_of_two_from_any_start(start, best):
    run = landscape(lambda k, _: None if k > 3 else abs(k - best))
    assert tuning.search(job_with(step_size=start), run)[0].job.step.size == 2.0**best


def test_the_search_stops_two_steps_past_the_best_unless_exhaustive():
    run = landscape(lambda k, _: 0 if k == 9 else 1 + abs(k + 2))
    near = tuning.search(job_with(step_size=0.25), run)
    assert sorted(math.log2(trial.job.step.size) for trial in near) == [-4, -3, -2, -1, 0]
    every = tuning.search(job_with(step_size=0.25), run, exhaustive=True)
    assert (len(every), every[0].job.step.size) == (41, 512)


def test_a_plateau_above_the_start_does_not_end_the_search():
    run = landscape(lambda k, _: 200 - k if k > -5 else abs(k + 6))
    assert tuning.search(job_with(step_size=4.0), run)[0].job.step.size == 2**-6


def test_a_lucky_score_above_the_start_does_not_end_the_search():
    run = landscape(lambda k, _: {5: 10, 4: 50, 3: 40, 2: 1}.get(k, 60))

    def lucky_at_32(job):
        trial = run(job)
        if job.step.size >= 32:
            trial.curve[-1].metrics["objective"] = 200.0
        return trial

    assert tuning.search(job_with(step_size=32.0), lucky_at_32)[0].job.step.size == 4


def test_eta_is_searched_only_where_it_has_an_effect():
    run = landscape(lambda k, eta: abs(k) + abs(eta - 0.01))
    assert tuning.search(job_with(), run, etas=[1, 0.01])[0].job.method.eta == 0.01
    plain = tuning.search(job_with(method_name="ef14-sgd"), run, etas=[1, 0.01])
    assert {trial.job.method.eta for trial in plain} == {0.1}


def test_accuracy_is_maximized():
    run = landscape(lambda k, _: 1 - abs(k + 5) / 50, "test_accuracy")
    assert tuning.search(job_with(), run)[0].job.step.size == 2**-5


def test_divergence_everywhere_is_an_error():
    with pytest.raises(Diverged, match="every step size"):
        tuning.search(job_with(), landscape(lambda *_: None))


def test_a_run_that_blows_up_is_dropped_at_its_next_evaluation():
    job = job_with(step_size=4.0, method_name="sgd")
    trial = tuning.attempt(job, problems.build(job), "grad_norm_sq")
    assert (trial.diverged, trial.curve[-1].round) == (True, 10)
    assert math.isfinite(trial.curve[-1].metrics["objective"])


def test_a_test_metric_needs_test_data():
    with pytest.raises(InputError, match="needs test data"):
        tuning.attempt(job_with(), problems.build(job_with()), "test_loss")


@pytest.mark.parametrize(
    ("changes", "eta", "init_batch"),
    [
        # L·δ/σ² is 100 and then ¼, and each of the four bounds is the least in turn.
        ({"contraction": 0.01, "rounds": 62_500, "noise": 0.1}, 0.02, 1),
        ({"contraction": 1.0, "rounds": 16, "workers": 100}, 0.25, 4),
        ({"contraction": 1.0, "rounds": 100, "workers": 1}, 0.05, 4),
        ({"contraction": 0.001, "rounds": 1}, 0.001, 4),
        ({"contraction": 0.5, "rounds": 1, "noise": 0.0}, 1.0, 1),
    ],
)
def test_theorem_3s_parameters(changes, eta, init_batch):
    given = {"smoothness": 2.0, "gap": 0.5, "noise": 2.0, "workers": 10**6} | changes
    chosen = theory.parameters(**given)
    assert (chosen.eta, chosen.init_batch) == (pytest.approx(eta), init_batch)
    assert chosen.step_size == pytest.approx(min(changes["contraction"] / 40, eta / 14))


def test_the_safe_step_heeds_the_workers_smoothness_and_refuses_nonsense():
    assert theory.safe_step_size(contraction=1, eta=1, smoothness=1, worker_smoothness=5) == 0.01
    for contraction in (0, 1.5, math.nan):
        with pytest.raises(InputError, match="contraction must be above 0 and at most 1"):
            theory.safe_step_size(contraction=contraction, eta=1, smoothness=1)
