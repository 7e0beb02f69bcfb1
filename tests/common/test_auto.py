"""Where `auto` spends its bytes."""

from dataclasses import replace

import torch

from ef21.common import compressors
from ef21.common.compressors import Residual
from ef21.common.layout import Layout
from ef21.common.payload import Dense, Factors, Sparse

LAYOUT = Layout.of_shapes([(60, 60)] * 3)


def send(compressor, scales, seed):
    entries = torch.randn(3, 3600, generator=torch.Generator().manual_seed(seed))
    return compressor.compress(Residual((entries * torch.tensor(scales)[:, None]).flatten()))


def ranks_after(compressor, scales, rounds):
    for seed in range(rounds):
        payload = send(compressor, scales, seed)
    return [part.rank for part in payload]


def test_rank_follows_the_error_and_its_total_stays():
    compressor = compressors.create("auto", LAYOUT)
    total = sum(ranks_after(compressor, [1, 1, 1], 1))
    assert ranks_after(compressor, [10, 1, 1], 76) == [total - 4, 2, 2]
    assert ranks_after(compressor, [1, 1, 10], 100) == [2, 2, total - 4]


def test_a_matrix_without_a_gradient_gives_up_its_rank():
    compressor = compressors.create("auto", LAYOUT)
    total = sum(ranks_after(compressor, [1, 1, 1], 1))
    assert sum(ranks_after(compressor, [1, 0, 1], 76)) == total - 2


def test_the_ranks_resume_with_the_same_bits():
    first, second = (compressors.create("auto", LAYOUT, seed=seed) for seed in (1, 2))
    ranks_after(first, [2, 1, 1], 37)
    second.load_state(first.state())
    for seed in range(20):
        ours, theirs = (send(each, [2, 1, 1], seed) for each in (first, second))
        assert [p.values.codes.tolist() for p in ours] == [p.values.codes.tolist() for p in theirs]


def test_under_adamw_a_lookup_table_is_sent_by_entries():
    small, large, matrix = Layout.of_shapes([(100, 32), (2000, 32), (100, 100)]).slots
    layout = Layout((replace(small, embedding=True), replace(large, embedding=True), matrix))
    residual = torch.ones(layout.size)
    layout.split(residual)[1][32:] = 0
    payload = compressors.create("auto", layout, adaptive_step=True).compress(Residual(residual))
    parts = sorted(payload, key=lambda part: part.offset)
    assert [type(part) for part in parts] == [Dense, Sparse, Factors]
    assert parts[1].indices.tolist() == list(range(32))
