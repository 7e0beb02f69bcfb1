import json

import numpy as np
import pytest
import torch

from ef21.common.errors import InputError
from ef21.common.settings.job import Job
from ef21.common.settings.task import TaskSettings
from ef21.lab.task import Task, agree, load_shard


@pytest.fixture
def found(tmp_path):
    """Found a run on one file for each site, and return each site's task."""

    def found(*contents, late=None, **settings):
        job = Job(task=TaskSettings(**{"model": "logistic"} | settings))

        def shard(name, content):
            (tmp_path / name).write_text(content)
            return load_shard(job, tmp_path / name, None, None)

        shards = {f"site{i}": shard(f"site{i}", content) for i, content in enumerate(contents)}
        profiles = {name: each.profile for name, each in shards.items()}
        agreement = agree(job, profiles)
        assert agreement == agree(job, dict(reversed(profiles.items())))
        joiners = [shard("late", late)] if late else []
        return [Task(job, each, agreement) for each in [*shards.values(), *joiners]]

    return found


def sparse_file(first_index, seed, features=slice(None)):
    """Rows in which each of 20 features has its own typical value."""
    typical = np.random.default_rng(0).uniform(1, 9, 20)
    values = typical + np.random.default_rng(seed).normal(0, 0.5, (40, 20))
    pairs = [list(enumerate(row, first_index))[features] for row in values]
    lines = [" ".join(f"{index}:{value:.2f}" for index, value in row) for row in pairs]
    return "".join(f"{number % 2} {line}\n" for number, line in enumerate(lines))


def test_tables_share_columns_classes_and_scaling(found):
    one, other = found(
        "time,x,same,label\n1700000001,10,0.1,cat\n1700000002,20,0.1,dog\n",
        "Label,SAME,X,Time\neel,0.1,30,1700000003\ndog,0.1,40,1700000004\neel,0.1,90,1700000005\n",
    )
    raw = np.array([[1, 10], [2, 20], [3, 30], [4, 40], [5, 90]])
    inputs = torch.cat([one.inputs, other.inputs]).numpy()
    assert inputs[:, 1:] == pytest.approx((raw - raw.mean(0)) / raw.std(0), abs=2e-3)
    assert not inputs[:, 0].any()
    assert (one.labels.tolist(), other.labels.tolist()) == ([0, 1], [2, 1, 2])


def test_numeric_classes_are_matched_and_sorted_by_value(found):
    one, other = found("x,label\n1,+2\n2,10\n", "x,label\n1,2.0\n2,9\n")
    assert (one.labels.tolist(), other.labels.tolist()) == ([0, 2], [0, 1])


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (["1 1:5 3:6\n", "2 2:7\n"], [[[5, 0, 6]], [[0, 7, 0]]]),
        (["1 0:5 2:6\n", "2 1:7\n"], [[[5, 0, 6]], [[0, 7, 0]]]),
        (["1 0:5\n", "2 2:7\n"], [[[5, 0, 0]], [[0, 0, 7]]]),
    ],
)
def test_sparse_sites_share_a_base_and_a_width(found, contents, expected):
    tasks = found(*contents)
    assert [task.inputs[:].to_dense().tolist() for task in tasks] == expected
    assert [task.inputs.matrix.toarray().tolist() for task in tasks] == expected


def test_a_site_that_happens_to_lack_index_zero_is_told_from_one_that_counts_from_one(found):
    lacks_highest = sparse_file(0, 1, slice(-1))
    _, other = found(lacks_highest, sparse_file(0, 2, slice(1, None)))
    assert (other.inputs[:].to_dense() != 0).all(0).tolist() == [False] + [True] * 19
    with pytest.raises(InputError, match="as if one counted from 0"):
        found(lacks_highest, sparse_file(1, 2, slice(-1)))
    with pytest.raises(InputError, match=r"'site1' .* one higher or lower"):
        found(lacks_highest, sparse_file(1, 2, slice(-5)))


@pytest.mark.parametrize(
    ("one", "other", "message", "remedy"),
    [
        ("a,b,label\n1,2,x\n", "a,label\n1,y\n", "lacks the columns 'b'", {"ignore": ["b"]}),
        ("1 0:1 1:1\n", "2 1:1 2:1\n", "counted from 0", {"zero_based": True}),
        ("1 1:1\n-1 1:1\n", "1 1:1\n2 1:1\n", "'-1', '1' and .* '1', '2'", {"classes": [-1, 1, 2]}),
        ("a,label\n1,Cat\n", "a,label\n1,cat\n", "'Cat' and .* 'cat'", {"classes": ["Cat", "cat"]}),
        ("a,label\n1,1\n", "a,label\n1,yes\n", "'1' and .* 'yes'", {"classes": [1, "yes"]}),
    ],
)
def test_a_conflict_is_refused_until_a_setting_settles_it(found, one, other, message, remedy):
    with pytest.raises(InputError, match=message) as refusal:
        found(one, other)
    assert "'site0'" in str(refusal.value)
    assert "'site1'" in str(refusal.value)
    assert len(found(one, other, **remedy)) == 2


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ("3 1:1\n", "has the classes '3'"),
        ("1 5:1\n", "uses feature 5, but the model ends at 2"),
        ("1 0:1\n", "uses index 0"),
        ("a,label\n1,1\n", "holds a table, not sparse rows"),
    ],
)
def test_a_late_joiner_must_fit(found, late, message):
    assert found("1 1:1\n2 2:1\n", late="2 1:1\n")[1].labels.tolist() == [1]
    with pytest.raises(InputError, match=f"late does not fit the run: it {message}"):
        found("1 1:1\n2 2:1\n", late=late)


def test_data_must_suit_the_model(found):
    with pytest.raises(InputError, match="cnn takes images"):
        found("1 1:1\n2 2:1\n", model="cnn")
    with pytest.raises(InputError, match="2 to 20,000 classes"):
        found("1 1:1\n")


def test_pixels_on_two_scales_are_refused(tmp_path):
    pixels = np.arange(32.0).reshape(2, 4, 4)
    profiles = {}
    for name, scale in [("bytes", 1), ("fractions", 255)]:
        np.savez(tmp_path / f"{name}.npz", x=pixels / scale, y=[0, 1])
        profiles[name] = load_shard(Job(), tmp_path / f"{name}.npz", None, None).profile
    with pytest.raises(InputError, match=r"'fractions' .* another scale"):
        agree(Job(), profiles)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"samples": 0},
        {"shape": []},
        {"shape": [1 << 40]},
        {"mean": [0.0]},
        {"mean": [], "deviation": []},
        {"deviation": [-1.0] * 64},
        {"deviation": [float("nan")] * 64},
        {"columns": ["a"] * 64},
        {"classes": []},
        {"rows": 1},
    ],
)
def test_a_malformed_profile_names_its_site(change):
    profile = load_shard(Job(), None, None, 0).profile
    with pytest.raises(InputError, match="'stranger'"):
        agree(Job(), {"a": profile, "stranger": json.dumps(json.loads(profile) | change)})
