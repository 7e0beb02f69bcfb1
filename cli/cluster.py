"""The commands that train on a real cluster: `run`, `server` and `worker`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ef21.cli.invitation import parse_advertised
from ef21.cli.options import Assignments, Data, Insecure, JobFile, Out, Plugins, TestData
from ef21.common.errors import InputError
from ef21.common.net.address import DEFAULT_PORT, Address
from ef21.common.settings import choices as stated

Device = Annotated[str, typer.Option(help="Where a built-in worker computes, as in cuda:0.")]
Prometheus = Annotated[
    str | None,
    typer.Option(metavar="[HOST:]PORT", help="Serve metrics over HTTP. A bare port is loopback."),
]
Weights = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A safetensors file that the run starts from."),
]


class RunCommand(TyperCommand):
    """Sets aside what follows `--`, which would otherwise be taken for the job file."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            cut = args.index("--")
            args, ctx.meta["command"] = args[:cut], args[cut + 1 :]
        return super().parse_args(ctx, args)


def run(
    context: typer.Context,
    job_file: JobFile = None,
    assignments: Assignments = None,
    data: Data = None,
    test_data: TestData = None,
    device: Device = "cpu",
    weights: Weights = None,
    out: Out = None,
    prometheus: Prometheus = None,
    plugins: Plugins = None,
) -> None:
    """Train on this machine: a master and its workers, as separate processes over gRPC.

    With `-- COMMAND...`, each worker is that command instead of the built-in task.
    """
    choices = stated.gather(job_file, assignments or ())
    command = context.meta.get("command")
    if command == []:
        raise InputError("nothing follows --; give a command, as in ef21 run -- python train.py")
    if command and (data or test_data or device != "cpu"):
        raise InputError(
            "--data, --test-data and --device are for the built-in task, not a command"
        )

    from ef21.cli import hosting, local, serving
    from ef21.common import plugins as plugin_files

    plugin_files.load(plugins)
    means = hosting.gather_means(weights)
    post = hosting.Post(local.LOOPBACK, means, prometheus=serving.prometheus_address(prometheus))
    if command:
        local.run_command(choices, out, post, command)
    else:
        sources = local.Sources(data, test_data, device, plugins or [])
        local.run_built_in(choices, out, post, sources)


def server(
    job_file: JobFile = None,
    assignments: Assignments = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to listen. Port 0 takes a free one.")
    ] = f"0.0.0.0:{DEFAULT_PORT}",
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="What workers dial, as behind NAT or Docker."),
    ] = None,
    weights: Weights = None,
    device: Annotated[
        str, typer.Option(help="Where the master keeps its vectors, as in cuda:0.")
    ] = "cpu",
    out: Out = None,
    keep_serving: Annotated[
        bool, typer.Option("--keep-serving", help="After the run ends, stay up for ef21 fetch.")
    ] = False,
    prometheus: Prometheus = None,
    insecure: Insecure = False,
    plugins: Plugins = None,
) -> None:
    """Start a master and wait for workers. On a folder that holds a run, resume it."""
    choices = stated.gather(job_file, assignments or ())
    address = Address.parse(listen)
    advertised = parse_advertised(advertise) if advertise else None

    from ef21.cli import hosting, serving
    from ef21.common import plugins as plugin_files

    plugin_files.load(plugins)
    metrics = serving.prometheus_address(prometheus)
    means = hosting.gather_means(weights, device)
    post = hosting.Post(address, means, insecure, metrics, keep_serving)
    hosting.serve(choices, out, post, advertised)


def worker(
    server: Annotated[
        str, typer.Option(metavar="HOST:PORT", envvar="EF21_SERVER", help="The master's address.")
    ],
    token: Annotated[
        str,
        typer.Option("--token", envvar="EF21_TOKEN", help="The master's join.token, or its text."),
    ],
    data: Data = None,
    test_data: TestData = None,
    index: Annotated[
        int | None,
        typer.Option(metavar="I", envvar="EF21_INDEX", help="Take shard I of the data, from 0."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="Its name in logs and reports.")] = None,
    device: Device = "cpu",
    assignments: Assignments = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep this worker's own ledger, state and model here."),
    ] = None,
    wait: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0, help="How long to keep dialling an absent master."),
    ] = None,
    insecure: Insecure = False,
    plugins: Plugins = None,
) -> None:
    """Join a master, and train its job's task on this machine's data."""
    choices = stated.parse_assignments(assignments or ())
    address = Address.parse(server)
    if test_data is not None and not test_data.exists():
        raise InputError(f"{test_data} does not exist")

    from ef21.common.net.tokens import Token

    parsed_token = Token.read(token)

    from ef21.cli import working
    from ef21.common import plugins as plugin_files
    from ef21.worker.core.greeting import Introduction
    from ef21.worker.transport.connection import Endpoint

    plugin_files.load(plugins)
    endpoint = Endpoint(address, parsed_token, insecure, wait)
    introduction = Introduction(choices, name, index, wants_index=data is None, built_in=True)
    working.work(endpoint, introduction, data, test_data, device, out)
