"""What goes on the page: which charts, with which lines, and the bars."""

from importlib.resources import files
from typing import NamedTuple

import jinja2
import numpy as np

from ef21.cli.report import charts, tables
from ef21.cli.report.charts import Axis, Chart, Series, plot
from ef21.cli.report.forecast import Forecast
from ef21.cli.report.run import Run
from ef21.cli.report.traffic import USES, Floats
from ef21.cli.units import format_bytes, format_rate, format_saving
from ef21.common.names import natural_order, printable

_COLOURS = 8
_MOST_METRICS = 6
_LEADING_METRICS = ("test_accuracy", "test_loss", "grad_norm_sq")
_LOGARITHMIC_SPAN = 20
_UNLIKE_RUNS = 8
"""Runs whose lengths differ by this factor share an axis only if it is logarithmic."""
_EXTREMES = 3


class Share(NamedTuple):
    name: str
    style: str
    size: str
    percent: float


class Saving(NamedTuple):
    label: str
    verdict: str
    bars: list[Share]


def render(runs: list[Run], forecasts: dict[str, Forecast]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(printable=printable, bytes=format_bytes)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        frame=charts,
        runs=runs,
        unit=_unit(runs),
        forecasts=forecasts,
        overview=tables.overview(runs, narrow=False),
        progress=[chart for chart in _progress_charts(runs) if chart],
        savings=_savings(runs),
        uses={run.label: [_shares(counts) for counts in run.traffic.uses] for run in runs},
        bandwidth={r.label: [c for way in (0, 1) if (c := _bandwidth(r, way))] for r in runs},
        workers={run.label: tables.workers(run, brief=False) for run in runs},
    )


def _unit(runs: list[Run]) -> str:
    """What the logs' `round` counts."""
    return "step" if any(run.takes_local_steps for run in runs) else "round"


def _style(index: int) -> str:
    return f"c{index % _COLOURS}" + (" dashed" if index >= _COLOURS else "")


def _progress_charts(runs: list[Run]) -> list[Chart | None]:
    names = list(dict.fromkeys(name for run in runs for name in run.curves))
    main = "loss" if "loss" in names or not names else names[0]
    # A metric that was logged once has no course to show.
    others = [
        name
        for name in dict.fromkeys([*_LEADING_METRICS, *names])
        if name != main and any(len(r.curves[name].rounds) > 1 for r in runs if name in r.curves)
    ]
    figures = [_metric_chart(runs, main, against) for against in ("time", "bytes")]
    if not all(run.timed for run in runs):
        figures.append(_metric_chart(runs, main, "rounds"))
    return figures + [_metric_chart(runs, name, "rounds") for name in others[:_MOST_METRICS]]


def _metric_chart(runs: list[Run], name: str, against: str) -> Chart | None:
    series = []
    for index, run in enumerate(runs):
        if (curve := run.curves.get(name)) and (run.timed or against != "time"):
            x = curve.rounds
            if against != "rounds":
                along = run.traffic.seconds if against == "time" else run.traffic.sent
                x = np.interp(x, *_from_round_zero(run.traffic.rounds, along))
            series.append(Series(run.label, _style(index), x, curve.values))
    if not series:
        return None
    ends = [float(one.x[-1]) for one in series]
    unlike = max(ends) > _UNLIKE_RUNS * min(ends) > 0
    if against == "time":
        seconds = Axis("seconds of training", "{:,.10g}".format, logarithmic=True)
        across = seconds if unlike else _time_axis(max(ends))
    elif against == "bytes":
        across = Axis("all bytes so far, up and down", format_bytes, logarithmic=unlike)
    else:
        across = Axis(_unit(runs), "{:,.10g}".format)
    values = np.concatenate([one.y for one in series])
    if name.endswith("accuracy") and 0 <= values.min() <= values.max() <= 1:
        upward = Axis(format=lambda share: f"{100 * share:.4g}%", from_zero=False)
    else:
        logarithmic = 0 < _LOGARITHMIC_SPAN * values.min() < values.max()
        upward = Axis(logarithmic=logarithmic, from_zero=False)
    along_name = f"{_unit(runs)}s" if against == "rounds" else against
    title = f"{'Loss' if name == 'loss' else name} against {along_name}"
    return plot(title, series, across, upward)


def _from_round_zero(rounds: Floats, along: Floats) -> tuple[Floats, Floats]:
    """A simulation's ledger has no set-up, and so no row before its first round."""
    return (np.append(0.0, rounds), np.append(0.0, along)) if rounds[0] else (rounds, along)


def _time_axis(seconds: float) -> Axis:
    units = (("hours", 3600), ("minutes", 60))
    name, unit = next((pair for pair in units if seconds >= 4 * pair[1]), ("seconds", 1))
    return Axis(f"{name} of training", lambda value: f"{value / unit:.6g}", unit=unit)


def _bandwidth(run: Run, direction: int) -> Chart | None:
    """Of many workers, only the extremes and the median, which bounds the page's size."""
    traffic = run.traffic
    if not run.timed or not traffic.workers or len(traffic.edges) < 2:
        return None
    workers = sorted(traffic.workers, key=lambda worker: natural_order(worker.name))
    middles = (traffic.edges[:-1] + traffic.edges[1:]) / 2
    series = []
    if len(workers) > _COLOURS:
        median = np.median([worker.rates[direction] for worker in workers], axis=0)
        series.append(Series(f"median of {len(workers):,}", "median", middles, median))
        workers.sort(key=lambda worker: -worker.rates[direction].sum())
        del workers[_EXTREMES:-_EXTREMES]
    for index, worker in enumerate(workers):
        series.append(Series(worker.name, _style(index), middles, worker.rates[direction]))
    title = ("Up, from each worker", "Down, to each worker")[direction]
    upward = Axis(format=format_rate, unit=1 / 8)
    return plot(title, series, _time_axis(traffic.edges[-1]), upward, traffic.gaps)


def _shares(counts: Floats) -> list[Share]:
    return [
        Share(use, f"c{index}", format_bytes(count), 100 * count / counts.sum())
        for index, (use, count) in enumerate(zip(USES, counts.tolist(), strict=True))
        if count
    ]


def _savings(runs: list[Run]) -> list[Saving]:
    """All bars share one scale."""
    known = [
        (index, run, saving, sum(run.summary.wire_bytes))
        for index, run in enumerate(runs)
        if run.summary and (saving := run.summary.saving)
    ]
    most = max((sent * max(1, saving) for _, _, saving, sent in known), default=0)

    def bar(name: str, style: str, count: float) -> Share:
        return Share(name, style, format_bytes(count), 100 * count / most)

    return [
        Saving(
            run.label,
            format_saving(saving),
            [bar("sent", _style(index), sent), bar("dense", "median", sent * saving)],
        )
        for index, run, saving, sent in known
    ]
