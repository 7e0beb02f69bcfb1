"""The closed forms, against autograd and against explicit matrices."""

import numpy as np
import pytest
import torch
from sklearn.datasets import dump_svmlight_file

from ef21.common.errors import InputError
from ef21.common.settings.resolve import resolve
from ef21.lab import problems


def job_for(model, workers=3, **task):
    settings = {f"task.{key}": value for key, value in task.items()}
    return resolve({"task.model": model, "workers": workers, **settings}, built_in=True)


def points(problem, workers):
    """One x for all workers, and one for each."""
    random = torch.Generator().manual_seed(0)
    size = problem.layout.size
    return [torch.randn(shape, generator=random) for shape in ((size,), (workers, size))]


@pytest.mark.parametrize(("classes", "density"), [(2, 0.05), (10, 1.0), (19, 0.3)])
def test_logistic_gradients_match_autograd(tmp_path, classes, density):
    random = np.random.default_rng(classes)
    inputs = random.normal(size=(120, 30)) * (random.random((120, 30)) < density)
    labels = np.arange(120) % classes
    data = tmp_path / ("rows.npz" if density == 1 else "rows.libsvm")
    if density == 1:
        np.savez(data, x=inputs, y=labels)
    else:
        dump_svmlight_file(inputs, labels, str(data), zero_based=False)
    job = job_for("logistic", regularization=0.1)
    fast, slow = (problems.build(job, data, bit_exact=exact) for exact in (False, True))
    assert (fast.closed_form, slow.closed_form) == (True, False)
    ours, theirs = torch.ones(2, 3, fast.layout.size)
    for x in points(fast, 3):
        # The kernel takes one path for a few entries, and another for many.
        for batch in (1, 64):
            fast.gradients(x, 5, batch, ours)
            slow.gradients(x, 5, batch, theirs)
            torch.testing.assert_close(ours, theirs)
        values = fast.exact_gradients(x, ours)
        assert values == pytest.approx(slow.exact_gradients(x, theirs), rel=1e-5)
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dissimilarity", [1.0, 100.0])
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_quadratics_follow_algorithm_2(seed, dissimilarity):
    job = job_for("quadratic", dimension=6, dissimilarity=dissimilarity)
    problem = problems.build(job.model_copy(update={"seed": seed}))
    tridiagonal = 2 * np.eye(6) - np.eye(6, k=1) - np.eye(6, k=-1)
    matrices = problem.scales[:, None, None] * tridiagonal + problem.shift * np.eye(6)
    offsets = np.outer(problem.offsets, np.eye(6)[0])
    assert np.linalg.eigvalsh(matrices.mean(0))[0] == pytest.approx(0.01, abs=1e-4)
    assert problem.start.tolist() == pytest.approx([6**0.5, 0, 0, 0, 0, 0])
    out = torch.empty(3, 6)
    for x in points(problem, 3):
        values, each = problem.exact_gradients(x, out), x.expand(3, 6).numpy()
        products = np.einsum("nij,nj->ni", matrices, each)
        assert out.numpy() == pytest.approx(products - offsets, abs=1e-4)
        assert values == pytest.approx((each * (products / 2 - offsets)).sum(1), abs=1e-3)


def test_the_quadratics_noise_is_one_number_for_all_coordinates():
    problem = problems.build(job_for("quadratic", 4000, dimension=3, noise=2.0))
    noisy, exact = torch.empty(2, 4000, 3)
    problem.gradients(problem.start, 0, 16, noisy)
    problem.exact_gradients(problem.start, exact)
    noise = noisy - exact
    assert noise.std(1).max() < 1e-5
    assert noise.std().item() == pytest.approx(2 / 4, rel=0.05)


def test_the_counterexamples_noise_is_theorem_1s():
    problem, out = problems.build(job_for("counterexample", 3000, noise=2.0)), torch.empty(3000, 2)
    problem.gradients(torch.zeros(2), 0, 30, out)
    noises, counts = (out / (2 * (3 / 300) ** 0.5)).unique(dim=0, return_counts=True)
    torch.testing.assert_close(noises, torch.tensor([[-2.0, -1], [0, 1], [2, 0]]))
    assert counts.min() > 900


@pytest.mark.parametrize("model", problems.SYNTHETIC)
def test_a_real_worker_gets_the_bits_of_its_row(model):
    job = job_for(model, 5)
    problem = problems.build(job)
    out = torch.empty(5, problem.layout.size)
    values = problem.exact_gradients(problem.start, out)
    problem.gradients(problem.start, 7, 2, out)
    for index in range(5):
        task = problems.synthetic_task(job, index)
        loss = task.loss(*task.batch(7, 2))
        loss.backward()
        assert task.model.x.grad.equal(out[index])
        assert task.evaluate(True) == [("loss", values[index], 1)]
        assert loss.item() == pytest.approx(values[index])
    with pytest.raises(InputError, match="indices 0 to 4"):
        problems.synthetic_task(job, 5)
