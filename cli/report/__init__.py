"""`ef21 report`: runs side by side, as a table in the terminal and as one HTML page."""

from pathlib import Path

from ef21.cli.report import page, tables
from ef21.cli.report.forecast import Line, forecast
from ef21.cli.report.run import Run, labels_for
from ef21.cli.runs import find_run
from ef21.cli.terminal import build_table, plain_console
from ef21.common.errors import InputError
from ef21.common.names import printable
from ef21.common.storage.files import write_text

MAX_RUNS = 16
_MOST_ROWS = 32


def write_report(paths: list[Path], out: Path | None, line: Line | None = None) -> None:
    folders = list({folder.path.resolve(): folder for folder in map(find_run, paths)}.values())
    if len(folders) > MAX_RUNS:
        raise InputError(f"a report compares at most {MAX_RUNS} runs, not {len(folders)}")
    out = out or (folders[0].path if len(folders) == 1 else Path()) / "report.html"
    # This also keeps a slip of the keyboard from replacing a log or a model.
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"--out names the page, as in report.html, and not {out}")
    labels = labels_for([folder.path for folder in folders])
    runs = [Run.read(folder, label) for folder, label in zip(folders, labels, strict=True)]
    forecasts = {run.label: forecast(run, line) for run in runs} if line else {}

    console = plain_console()
    console.print(build_table(console, *tables.overview(runs)))
    if len(runs) == 1 and runs[0].traffic.workers:
        console.print()
        headings, rows = tables.workers(runs[0], brief=True)
        console.print(build_table(console, headings, rows[:_MOST_ROWS]))
        if len(rows) > _MOST_ROWS:
            console.print(f"{len(rows) - _MOST_ROWS:,} more workers are on the page.")
    for run in runs:
        for note in run.notes:
            console.print(printable(f"{run.label}: {note}"), style="yellow", soft_wrap=True)
    for label, it in forecasts.items():
        console.print(f"\nForecast for {label}, at {line}:", style="bold", soft_wrap=True)
        console.print(build_table(console, *it.table))
        console.print("\n".join(it.advice), soft_wrap=True)

    html = page.render(runs, forecasts)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, html, durable=False)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; choose another --out") from None
    console.print(printable(f"The report is in {out}"), soft_wrap=True)
