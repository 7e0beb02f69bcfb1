"""The commands that look at a run without taking part in it."""

from pathlib import Path
from typing import Annotated

import typer

from ef21.cli.options import Insecure
from ef21.common.errors import Error, InputError

_SERVER = typer.Option(metavar="HOST:PORT", envvar="EF21_SERVER", help="The master's address.")
_TOKEN = typer.Option("--token", envvar="EF21_TOKEN", help="The master's join.token, or its text.")


def status(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="A run's folder, or a parent of runs for its newest."),
    ] = None,
    server: Annotated[str | None, _SERVER] = None,
    token: Annotated[str | None, _TOKEN] = None,
    once: Annotated[bool, typer.Option("--once", help="Print one table and exit.")] = False,
    insecure: Insecure = False,
) -> None:
    """Show each worker's bytes, rates and times, live. By default, of the newest run in runs/."""
    from ef21.cli import status as view

    # EF21_SERVER may be set for other commands, so a folder that is named comes first.
    if folder is not None or server is None:
        view.of_folder(folder or Path("runs"), once=once)
    elif token is None:
        raise InputError("--server needs --token: the master's join.token, or its text")
    else:
        from ef21.cli.remote import Remote

        view.of_master(Remote.parse(server, token, insecure=insecure), once=once)


def fetch(
    server: Annotated[str, _SERVER],
    token: Annotated[str, _TOKEN],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the copy goes. The default is a folder in runs/."),
    ] = None,
    insecure: Insecure = False,
) -> None:
    """Copy a remote run's logs and model to this machine. Run it again to update them."""
    from ef21.cli import fetching
    from ef21.cli.remote import Remote

    fetching.fetch(Remote.parse(server, token, insecure=insecure), out)


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Runs' folders. A parent stands for its newest run."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html",
            help="The page. The default is report.html, in the run's folder or, for several, here.",
        ),
    ] = None,
    mbit: Annotated[
        float | None,
        typer.Option(metavar="MBIT/S", help="Forecast a step on links of this speed each way."),
    ] = None,
    rtt: Annotated[
        float | None, typer.Option(metavar="MS", help="The round trip of those links.")
    ] = None,
) -> None:
    """Print a table of one or several runs, and write an HTML page with their charts."""
    from ef21.cli.report import write_report
    from ef21.cli.report.forecast import Line

    if (mbit is None) != (rtt is None):
        raise InputError("a forecast needs both --mbit and --rtt, as in --mbit 20 --rtt 80")
    write_report(folders, out, None if mbit is None or rtt is None else Line(mbit, rtt))


def health(
    server: Annotated[str, _SERVER],
    token: Annotated[str, _TOKEN],
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, max=3600, help="How long to wait.")
    ] = 5.0,
    insecure: Insecure = False,
) -> None:
    """Exit with 0 if a master is serving, and 1 if not. For Docker's and Kubernetes' probes."""
    from ef21.cli.remote import Remote

    # Docker reserves the exit status 2, which a token that is not yet written would give.
    try:
        serving = Remote.parse(server, token, insecure=insecure).is_serving(timeout)
    except Error as error:
        raise Error(str(error)) from None
    if not serving:
        raise Error(f"the master at {server} is not serving")
    print("serving")
