"""The commands that look at a run without taking part in it."""

from typing import Annotated

import typer

from ef21.cli.options import Insecure
from ef21.common.errors import Error

_SERVER = typer.Option(metavar="HOST:PORT", envvar="EF21_SERVER", help="The master's address.")
_TOKEN = typer.Option("--token", envvar="EF21_TOKEN", help="The master's join.token, or its text.")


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
