import math

import numpy as np
import pytest
import torch

from ef21.common.settings.job import Job
from ef21.common.settings.task import TaskSettings
from ef21.lab import models
from ef21.lab.task import Task, agree, load_shards


def tasks(data=None, workers=2, seed=0, **settings):
    job = Job(workers=workers, seed=seed, task=TaskSettings(**settings))
    shards = load_shards(job, data, None)
    agreement = agree(job, {str(shard.index): shard.profile for shard in shards})
    return [Task(job, shard, agreement) for shard in shards]


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize(
    ("name", "shape", "classes", "size"),
    [
        ("logistic", (784,), 10, 7850),
        ("mlp", (784,), 10, 235_146),
        ("cnn", (1, 28, 28), 10, 206_922),
        ("resnet18", (3, 32, 32), 10, 11_173_962),
        ("gpt", (), 65, 421_697),
    ],
)
def test_weights_come_from_the_seed_alone(name, shape, classes, size):
    state = torch.get_rng_state()
    first, again, other = (weights(models.build(name, shape, classes, s)) for s in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    assert len(first) == size
    assert torch.equal(first, again)
    assert not first.any() if name == "logistic" else not torch.equal(first, other)


@pytest.mark.parametrize(("model", "rounds"), [("logistic", 40), ("mlp", 100), ("cnn", 200)])
def test_a_model_learns_the_digits(model, rounds):
    (task,) = tasks(workers=1, model=model)
    optimizer = torch.optim.SGD(task.model.parameters(), lr=0.3)
    for number in range(rounds):
        optimizer.zero_grad()
        task.loss(*task.batch(number, 32)).backward()
        optimizer.step()
    metrics = {name: mean for name, mean, _ in task.evaluate(final=True)}
    assert min(metrics["test_accuracy"], metrics["train_accuracy"]) > 0.85
    assert metrics["loss"] == pytest.approx(task.loss(task.inputs, task.labels).item(), rel=1e-4)


def test_logistic_regression_is_the_papers(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.full((2, 1, 1), 51, np.uint8), y=[0, 1])
    task, _ = tasks(tmp_path / "d.npz", model="logistic")
    task.model.load_state_dict({"weight": torch.tensor([[0.0], [3]]), "bias": torch.eye(2)[1]})
    expected = math.log(1 + math.exp(3 * 0.2 + 1)) + 0.001 * (9 / 10 + 1 / 2)
    assert task.loss(*task.batch(0, 3)).item() == pytest.approx(expected)


def test_batches_are_uniform_and_keep_no_state():
    one, other = tasks()
    drawn = one.rows(7, 32)
    counts = np.bincount(torch.cat([one.rows(number, 1000) for number in range(72)]))
    assert (len(counts), counts.std()) == (len(one.labels), pytest.approx(10, rel=0.1))
    assert torch.equal(drawn, one.rows(7, 32))
    assert torch.equal(one.batch(7, 32)[0], one.inputs[drawn])
    for different in (one.rows(8, 32), other.rows(7, 32), tasks(seed=1)[0].rows(7, 32)):
        assert not torch.equal(drawn, different)


def test_pooled_metrics_are_those_of_the_whole_test_set():
    parts = [task.evaluate(final=False) for task in tasks(workers=7)]
    for position, (_, mean, count) in enumerate(tasks(workers=1)[0].evaluate(final=False)):
        total = sum(part[position][1] * part[position][2] for part in parts)
        assert total / count == pytest.approx(mean, rel=1e-4)


@pytest.mark.parametrize("model", ["logistic", "mlp"])
def test_sparse_batches_give_the_dense_gradient(tmp_path, model):
    (tmp_path / "s").write_text("1 1:2 4:-1\n2\n1 2:3\n2 1:1 2:1 3:1\n")
    (task,) = tasks(tmp_path / "s", workers=1, model=model)
    inputs, labels = task.batch(0, 16)
    assert inputs.is_sparse
    sparse, dense = (
        torch.autograd.grad(task.loss(each, labels), list(task.model.parameters()))
        for each in (inputs, inputs.to_dense())
    )
    torch.testing.assert_close(sparse, dense)
    assert [name for name, _, _ in task.evaluate(final=True)] == ["loss", "train_accuracy"]


def test_evaluation_leaves_batch_norm_alone(tmp_path):
    images = np.random.default_rng(0).random((4, 3, 9, 9))
    np.savez(tmp_path / "d.npz", x=images, y=[0, 1, 0, 1])
    (task,) = tasks(tmp_path / "d.npz", workers=1, model="resnet18")
    before = [buffer.clone() for buffer in task.model.buffers()]
    assert task.evaluate(final=True)[0][1] == pytest.approx(math.log(2), abs=0.05)
    assert task.model.training
    torch.testing.assert_close(before, list(task.model.buffers()))


def test_gpt_predicts_the_next_character_without_seeing_it(tmp_path):
    text = "abcdé" * 576 + "XYZ " * 80
    (tmp_path / "t.txt").write_text(text, encoding="utf-8")
    parts = tasks(tmp_path / "t.txt", model="gpt")
    inputs, labels = parts[1].batch(0, 2)
    characters = sorted(set(text))
    assert "".join(characters[index] for index in [inputs[0, 0], *labels[0]]) in text[:2880]
    assert sum(task.evaluate(final=False)[1][2] for task in parts) == 319 // 64 * 64
    changed = torch.cat([inputs[:, :40], inputs[:, 40:] * 0], dim=1)
    logits, changed_logits = parts[1].model(inputs), parts[1].model(changed)
    torch.testing.assert_close(logits[:, :40], changed_logits[:, :40])
    assert not torch.allclose(logits[:, 40:], changed_logits[:, 40:])
