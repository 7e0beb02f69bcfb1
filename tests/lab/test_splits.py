import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from ef21.common.errors import InputError
from ef21.common.settings.job import Job
from ef21.common.settings.task import TaskSettings
from ef21.lab.data.splits import split_rows
from ef21.lab.task import load_shard, load_shards

UNEVEN = np.repeat(np.arange(5), [40, 55, 60, 45, 50])


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=40),
    st.sampled_from(["label", "iid", "dirichlet:0.001", "dirichlet:0.5", "dirichlet:1e6"]),
    st.integers(0, (1 << 63) - 1),
    st.data(),
)
def test_every_row_is_dealt_once_and_no_shard_is_empty(labels, split, seed, data):
    workers = data.draw(st.integers(1, len(labels)))
    parts = split_rows(np.array(labels), workers, split, seed)
    assert len(parts) == workers
    assert all(map(len, parts))
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))


def test_each_class_has_its_own_workers_when_they_divide():
    parts = split_rows(UNEVEN, 10, "label", 0)
    assert [set(UNEVEN[part]) for part in parts] == [{worker // 2} for worker in range(10)]


def test_otherwise_sorted_rows_are_cut_in_equal_parts():
    parts = split_rows(UNEVEN[::-1], 2, "label", 0)
    assert [sorted(UNEVEN[::-1][part]) for part in parts] == UNEVEN.reshape(2, -1).tolist()


def test_the_concentration_sets_the_skew():
    labels = np.repeat(np.arange(200), 100)
    for concentration in (0.1, 10):
        part = split_rows(labels, 4, f"dirichlet:{concentration}", 0)[0]
        shares = np.bincount(labels[part], minlength=200) / 100
        assert shares.var() == pytest.approx(3 / 16 / (4 * concentration + 1), rel=0.25)


@pytest.mark.parametrize("split", ["random", "dirichlet", "dirichlet:0", "dirichlet:nan", "iid:1"])
def test_an_unknown_split_is_refused(split):
    with pytest.raises(ValidationError, match="label, iid or dirichlet"):
        TaskSettings(split=split)


def test_a_worker_alone_cuts_the_shard_that_a_launcher_would():
    job = Job(workers=7, seed=3, task=TaskSettings(split="dirichlet:0.1"))
    shards = load_shards(job, None, None)
    assert load_shard(job, None, None, 5).digest == shards[5].digest
    assert len({shard.digest for shard in shards}) == 7
    assert (sum(s.samples for s in shards), sum(len(s.test) for s in shards)) == (1437, 360)


def test_impossible_shards_are_refused():
    with pytest.raises(InputError, match="too few for 2000 workers"):
        load_shards(Job(workers=2000), None, None)
    with pytest.raises(InputError, match="0 to 3"):
        load_shard(Job(), None, None, 4)
