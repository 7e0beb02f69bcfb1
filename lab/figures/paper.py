"""The set-up of each figure in Fatkhullin, Tyurin and Richtárik (2023)."""

from dataclasses import dataclass

from ef21.common.settings.choices import Choices
from ef21.lab.figures.plan import Curve, Figure, Panel


@dataclass(frozen=True)
class Dataset:
    name: str
    rows: int
    parameters: int
    """d of the paper's model on it."""


@dataclass(frozen=True)
class Experiment:
    figure: Figure
    quick: Choices
    """The settings of a short run, which shows that it works and not how it ends."""
    dataset: Dataset | None = None


_MNIST = Dataset("MNIST", 60_000, 7850)
_REAL_SIM = Dataset("real-sim", 72_309, 41_918)
_CIFAR = Dataset("CIFAR-10", 50_000, 11_173_962)

_ROUNDS = 9400
"""The paper's axes end at 3·10⁶ bits for K = 10, and at 3·10⁷ for K = 100."""


def _curve(method: str, exponent: int | None = None) -> Curve:
    step = {} if exponent is None else {"step.size": 2.0**exponent}
    return Curve(method.upper().replace("IDEAL", "ideal"), {"method.name": method, **step})


def _panels(
    key: str, methods: tuple[str, ...], exponents: dict[int, tuple[int, ...]]
) -> list[Panel]:
    """One panel for each value of `key`, with the paper's step size for each method."""
    symbol = "n" if key == "workers" else "B"
    return [
        Panel(
            f"{symbol} = {value}",
            [_curve(method, exponent) for method, exponent in zip(methods, row, strict=True)],
            {key: value},
        )
        for value, row in exponents.items()
    ]


def _divergence(title: str, schedule: Choices) -> Experiment:
    alone = [_curve(method) for method in ("ef21-sgd", "ef21-sgdm", "ef21-sgd-ideal")]
    # The paper does not state its start. Theorem 3 asks for B_init = σ²/(L·f(x⁰)).
    settled = {"method.name": "ef21-sgdm", "task.init_batch": 20_000}
    alone.append(Curve("EF21-SGDM, B_init = 20,000", settled))
    crowds = [
        Curve(f"EF21-SGD, n = {workers:,}", {"method.name": "ef21-sgd", "workers": workers})
        for workers in (50, 500, 5000, 10_000)
    ]
    panels = [Panel("n = 1", alone, {"workers": 1}), Panel("More workers", crowds)]
    choices = {"preset": "paper", "task.model": "counterexample", "rounds": 10_000} | schedule
    return Experiment(
        Figure(title, panels, choices, "round", "objective", seeds=10), {"rounds": 1000}
    )


def _logistic(title: str, panels: list[Panel], dataset: Dataset, choices: Choices) -> Experiment:
    base = {"preset": "paper", "task.model": "logistic", "rounds": _ROUNDS}
    figure = Figure(title, panels, base | choices, "paper_bits", "grad_norm_sq", equal_cost=True)
    return Experiment(figure, {"rounds": 800}, dataset)


def _quadratics() -> Experiment:
    curves = [
        Curve(f"{method.upper()}, γ = 2^{k}", _curve(method, k).choices)
        for method in ("ef14-sgd", "ef21-sgdm")
        for k in (-4, -3, -2)
    ]
    panels = [Panel(f"σ = {noise}", curves, {"task.noise": noise}) for noise in (0.001, 0.01)]
    # The paper does not state K. Its axis ends at 8,000 rounds of K = 2.
    choices = {"task.model": "quadratic", "workers": 100, "rounds": 8000, "method.uplink": "topk:2"}
    title = "Quadratics, n = 100, d = 1,000, Top-2"
    figure = Figure(title, panels, {"preset": "paper"} | choices, "paper_bits", "grad_norm_sq")
    return Experiment(figure, {"rounds": 1000})


def _resnet(metric: str, batches: tuple[int, ...]) -> Experiment:
    curves = [_curve(method) for method in (*_THREE, "sgd")]
    panels = [Panel(f"B = {batch}", curves, {"task.batch": batch}) for batch in batches]
    choices = {
        "preset": "paper",
        "task.model": "resnet18",
        "task.split": "iid",
        "cluster.fix_batch_norm": False,
        "workers": 5,
        "rounds": 35_000,
        "method.uplink": "topk:2000000",
        "step.size": 0.05,
    }
    title = "ResNet-18, n = 5, Top-2,000,000"
    figure = Figure(title, panels, choices, "paper_bits", metric, equal_cost=True, points=10)
    return Experiment(figure, {"rounds": 4}, _CIFAR)


_THREE = ("ef14-sgd", "ef21-sgd", "ef21-sgdm")
_FOUR = (*_THREE, "ef21-sgd2m")
_FIVE = (*_FOUR, "neolithic")
_DECAYING: Choices = {"step.schedule": "inverse-sqrt", "method.eta_schedule": "inverse-sqrt"}

EXPERIMENTS: dict[int, Experiment] = {
    1: _divergence("Theorem 1's problem, γ = η = 0.001", {"step.size": 0.001, "method.eta": 0.001}),
    2: _logistic(
        "Logistic regression, n = 10, Top-10",
        _panels(
            "task.batch",
            _FIVE,
            {1: (-4, -6, -7, -5, -3), 32: (-2, -7, -4, -4, 0), 128: (-2, -6, -3, -4, 0)},
        ),
        _MNIST,
        {"workers": 10, "method.uplink": "topk:10"},
    ),
    3: _logistic(
        "Logistic regression, B = 128, Top-100",
        _panels("workers", _FOUR, {1: (6, 3, 6, 5), 10: (7, 6, 9, 9), 100: (7, 7, 9, 9)}),
        _REAL_SIM,
        {"task.batch": 128, "task.split": "iid", "method.uplink": "topk:100"},
    ),
    4: _divergence(
        "Theorem 1's problem, γ = η = 0.1/√(t+1)", {"step.size": 0.1, "method.eta": 0.1} | _DECAYING
    ),
    5: _logistic(
        "Logistic regression, n = 100, Top-10",
        _panels("task.batch", _THREE, {1: (-1, -5, -5), 32: (0, -6, -3), 128: (0, -6, -2)}),
        _MNIST,
        {"workers": 100, "method.uplink": "topk:10"},
    ),
    6: _logistic(
        "Logistic regression, B = 1, Top-100",
        _panels("workers", _THREE, {1: (0, 1, 0), 10: (3, 3, 3), 100: (6, 6, 7)}),
        _REAL_SIM,
        {"task.batch": 1, "task.split": "iid", "method.uplink": "topk:100"},
    ),
    7: _quadratics(),
    8: _resnet("objective", (8, 25)),
    9: _resnet("test_accuracy", (25,)),
}
