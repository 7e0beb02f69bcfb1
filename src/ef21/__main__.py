"""The `ef21` command's entry point, which ends every expected failure with one message."""

import sys

from ef21.common.errors import Error
from ef21.common.names import printable

_TYPER_INTERRUPTED = 130


def main() -> None:
    try:
        from ef21.cli.main import app

        app(prog_name="ef21")
    except Error as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        _fail(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}", 1)
    except KeyboardInterrupt:
        _fail("interrupted", 1)
    except SystemExit as leaving:
        if leaving.code != _TYPER_INTERRUPTED:
            raise
        _fail("interrupted", 1)


def _fail(message: str, status: int) -> None:
    print("ef21:", "\n".join(map(printable, message.splitlines())), file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()
