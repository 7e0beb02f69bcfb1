"""The `ef21` command. Each subcommand imports what it needs when it runs."""

import logging
from importlib.metadata import version
from typing import Annotated

import typer

from ef21.cli import cluster, inspection, predict, research

app = typer.Typer(
    help="Train one PyTorch model across slow links with EF21-SGDM, and count every byte.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=cluster.RunCommand)(cluster.run)
for command in (
    cluster.server,
    cluster.worker,
    inspection.status,
    inspection.fetch,
    inspection.report,
    inspection.health,
    predict.predict,
    research.simulate,
    research.tune,
    research.compare,
    research.reproduce,
    research.theory,
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print("ef21", version("ef21"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    logging.basicConfig(format="%(message)s")
