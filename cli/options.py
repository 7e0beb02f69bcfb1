"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[
    Path | None, typer.Argument(metavar="[JOB.toml]", help="A job file.", show_default=False)
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in rounds=100."),
]
Data = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="Training data. The default is the bundled digits."),
]
TestData = Annotated[Path | None, typer.Option(metavar="PATH", help="Held-out data.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where results go. The default is a new folder in runs/."),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE.py", help="Load your own compressor or method."),
]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Use plain text: anyone on the path can read and join.")
]
