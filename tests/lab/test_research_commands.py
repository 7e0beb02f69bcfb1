"""simulate, tune, compare, reproduce and theory, as typed, on jobs of a few rounds."""

import csv
import json
import tomllib

import numpy as np
import pytest
import typer
from matplotlib.image import imread
from typer.testing import CliRunner

from ef21.cli import research
from ef21.common.errors import InputError
from ef21.common.settings.choices import flatten
from ef21.common.settings.resolve import resolve
from ef21.lab.figures import plan, studies
from ef21.lab.figures.paper import EXPERIMENTS

SMALL = "--set task.model=quadratic --set task.dimension=20 --set rounds=60"


@pytest.fixture
def ef21(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    for name in ("simulate", "tune", "compare", "reproduce", "theory"):
        app.command()(getattr(research, name))

    def invoke(line):
        result = CliRunner().invoke(app, line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return invoke


def final_rows(path, *keys):
    with path.open(encoding="utf-8") as file:
        return {tuple(row[key] for key in keys): row for row in csv.DictReader(file)}


def test_simulate_shows_real_bytes_beside_the_papers_count(ef21, tmp_path):
    output = ef21(f"simulate {SMALL} --set method.value_bits=32")
    (summary,) = tmp_path.glob("runs/*/summary.json")
    assert json.loads(summary.read_text())["paper_bits_up"] == 60 * 2 * 32
    assert "The paper would count 3,840 bits" in output
    assert "\x1b" not in output


def test_tune_saves_the_job_with_the_best_step_size(ef21, tmp_path):
    output = ef21(f"tune {SMALL} --set step.size=64 --metric objective --out tuned")
    rows = final_rows(tmp_path / "tuned" / "tuning.csv", "step_size", "round")
    ends = {
        float(size): np.median([float(rows[size, r]["objective"]) for r in ("54", "57", "60")])
        for size, number in rows
        if number == "60"
    }
    job = tomllib.loads((tmp_path / "tuned" / "best.toml").read_text())
    assert job["step"]["size"] == min(ends, key=ends.get) < 8
    assert rows["64.0", "0"]["diverged"] == "1"
    assert "diverged" in output
    with pytest.raises(InputError, match="exists already"):
        ef21(f"tune {SMALL} --out tuned")


def test_compare_gives_every_method_the_same_bytes(ef21, tmp_path):
    contenders = "--method ef21-sgdm --method ef14-sgd,method.uplink=topk:1 --method sgd"
    ef21(f"compare {SMALL} {contenders} --seeds 2 --equal bytes_up --out .")
    rows = final_rows(tmp_path / "comparison.csv", "curve", "seed")
    assert len(rows) == 6
    budget = float(rows["ef21-sgdm", "0"]["bytes_up"])
    for (curve, _), row in rows.items():
        assert float(row["bytes_up"]) == pytest.approx(budget, rel=0.15)
        assert row["step_size"] == rows[curve, "0"]["step_size"]
    assert int(rows["sgd", "0"]["round"]) < 10 < 60 < max(int(r["round"]) for r in rows.values())
    assert rows["sgd", "0"]["objective"] != rows["sgd", "1"]["objective"]


def test_reproduce_writes_a_plot_and_its_numbers(ef21, tmp_path):
    ef21("reproduce 4 --quick --seeds 2 --set rounds=10 --out .")
    rows = final_rows(tmp_path / "figure-4.csv", "panel", "curve", "seed")
    assert len(rows) == 8 * 2
    assert {row["round"] for row in rows.values()} == {"10"}
    assert imread(tmp_path / "figure-4.png").std() > 0.05


def test_other_data_is_labelled_as_a_stand_in_and_neolithic_gets_equal_bits(tmp_path):
    random = np.random.default_rng(0)
    np.savez(tmp_path / "toy.npz", x=random.normal(size=(200, 24)), y=np.arange(200) % 2)
    source = plan.Source(tmp_path / "toy.npz")
    figure, notes = studies.reproduction(
        "figure-2", source, {"rounds": 10}, quick=False, tuned=False, seeds=None
    )
    assert notes[:2] == [
        "Data: toy.npz, as a stand-in for MNIST.",
        "Unlike the paper: rounds = 10.",
    ]
    rounds = {run.curve: run.trial.job.rounds for run in plan.run(figure, source)}
    assert (rounds["EF21-SGDM"], rounds["NEOLITHIC"]) == (10, 2)


@pytest.mark.parametrize("number", range(1, 10))
def test_every_figure_is_made_of_valid_jobs_with_the_papers_preset(number):
    jobs = plan.jobs_of(EXPERIMENTS[number].figure).values()
    assert {(job.method.init, job.method.downlink) for job in jobs} == {("gradient", "exact")}
    assert len(set(map(str, jobs))) == len(jobs) >= 4


def test_theory_prints_a_job(ef21):
    options = "--contraction 1 --smoothness 2 --gap 0.5 --noise 2 --workers 1 --rounds 100"
    job = resolve(flatten(tomllib.loads(ef21(f"theory {options}"))), built_in=True)
    assert (job.method.eta, job.task.init_batch) == (0.05, 4)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("reproduce 10", "Figures 1 to 9"),
        ("reproduce 2", "needs --data: MNIST"),
        ("reproduce 1 --seeds 0", "seeds must be 1 to"),
        ("compare --method sgd,sgdm", "repeat --method"),
        ("compare --method ef14-sgd --set step.rule=adamw", "step.rule must be sgd"),
        ("simulate --plugin missing.py", "missing.py is not a file"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(ef21, tmp_path, line, cause):
    with pytest.raises(InputError, match=cause):
        ef21(line)
    assert not list(tmp_path.iterdir())
