"""`ef21 report --mbit --rtt` against the clock, on shaped links. Needs root.

Two workers train the built-in GPT on program text under AdamW, for 100 steps on loopback. From that
run's folder the report forecasts a step on each link. Each link then carries dense float32, a round
every step, and `local_steps="auto"`. A measurement leaves out the first third of its steps, in
which TCP finds its window and `auto` its number of steps, and the last tenth, whose exchange
nothing hides.
"""

import argparse
import inspect
import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import processes, report
from benchmarks.network import Host, Link, Network
from benchmarks.processes import Crew, crew
from benchmarks.report import Row

_WORKERS = 2
_BATCH = 8
_SHORT_STEPS = 100
_LEAST_STEPS = 3
_MODES = {
    "dense": {"method.uplink": "dense", "method.value_bits": 32},
    "a round every step": {},
    "local steps": {"method.local_steps": "auto"},
}
_HEADINGS = {
    "link": "Link",
    "mode": "Training",
    "forecast_ms": "Forecast, ms a step",
    "measured_ms": "Measured",
    "error": "Error %",
    "forecast_steps": "Steps a round, forecast",
    "measured_steps": "chosen",
}


def take_part(index: int) -> None:
    """Train once for each line of input, and print the seconds of a step."""
    import torch

    import ef21
    from ef21.lab.data.text import CONTEXT
    from ef21.lab.models.gpt import Gpt

    text = torch.tensor(list(inspect.getsource(argparse).encode())) % 128
    windows = text.unfold(0, CONTEXT + 1, 1)
    print("ready", flush=True)
    for line in sys.stdin:
        steps, keywords = json.loads(line)
        torch.manual_seed(0)
        model, marks = Gpt((CONTEXT,), 128), []
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, mean=parameter.ndim == 1, std=0.02)
        torch.manual_seed(1 + index)
        own = torch.optim.AdamW(model.parameters(), lr=1e-3)
        with ef21.wrap(model, own, index=index, **keywords) as optimizer:
            for _ in optimizer.batches([None], steps):
                batch = windows[torch.randint(len(windows), (_BATCH,))]
                optimizer.zero_grad()
                logits = model(batch[:, :-1]).transpose(1, 2)
                torch.nn.functional.cross_entropy(logits, batch[:, 1:]).backward()
                optimizer.step()
                marks.append(time.monotonic())
        settled = marks[(steps - 1) // 3 : steps - steps // 10]
        print((settled[-1] - settled[0]) / (len(settled) - 1), flush=True)


def assemble(workers: Crew, hosts: Sequence[Host | None]) -> None:
    for index, host in enumerate(hosts):
        command = [sys.executable, "-m", "benchmarks.forecast", "--as-worker", index]
        workers.start(f"worker-{index}", command, host)
    workers.gather(len(hosts))


def train(
    workers: Crew, master: Crew, host: Host | None, settings: Mapping[str, object], steps: int
) -> float:
    """The seconds of a step on the slowest worker."""
    address = f"{host.address}:7021" if host else processes.free_address()
    keywords = master.start_ef21_master(address, {"workers": _WORKERS, **settings}, host)
    for process in workers.processes.values():
        print(json.dumps([steps, keywords], default=str), file=process.stdin)
    seconds = max(float(words[0]) for words in workers.gather(_WORKERS))
    master.wait_until(lambda: master.processes["master"].poll() == 0)
    return seconds


def compare(short_run: Path, link: Link, seconds: float) -> list[Row]:
    from ef21.cli.report.forecast import Line, forecast
    from ef21.cli.report.run import Run
    from ef21.cli.runs import read_summary
    from ef21.common.storage.run_folder import RunFolder

    rows = []
    line = Line(link.megabits, 2 * link.delay_ms)
    outlooks = forecast(Run.read(RunFolder(short_run), "short"), line).outlooks
    with crew() as workers, Network() as network:
        host = network.add_host()
        assemble(workers, [network.add_host(link) for _ in range(_WORKERS)])
        for outlook in outlooks:
            report.progress(f"{link}: {outlook.mode}")
            steps = max(_LEAST_STEPS, round(seconds / outlook.seconds))
            with crew() as master:
                measured = train(workers, master, host, _MODES[outlook.mode], steps)
                summary = read_summary(RunFolder(master.folder / "run"))
            row = {"link": str(link), "mode": outlook.mode}
            row |= {"forecast_ms": 1e3 * outlook.seconds, "measured_ms": 1e3 * measured}
            row |= {"forecast_steps": outlook.steps, "measured_steps": summary.local_steps}
            rows.append(row | {"error": 100 * (outlook.seconds / measured - 1)})
    return rows


def main() -> None:
    parser = report.parser("forecast", __doc__)
    links = ["100+10", "20+40", "5+100"]
    parser.add_argument(
        "--links", nargs="+", default=links, help="MBIT+MS, with the delay each way"
    )
    parser.add_argument("--seconds", type=float, default=7, help="of each measurement")
    parser.add_argument("--as-worker", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_worker is not None:
        take_part(options.as_worker)
        return
    rows = []
    with crew() as short:
        with crew() as workers:
            assemble(workers, [None] * _WORKERS)
            train(workers, short, None, {}, _SHORT_STEPS)
        for link in map(Link.parse, options.links):
            rows += compare(short.folder / "run", link, options.seconds)
    report.publish(options.json, rows, _HEADINGS)


if __name__ == "__main__":
    main()
