"""The failures that ef21 reports as one message, without a traceback."""


class Error(Exception):
    """A run cannot go on. Commands exit with `exit_status`."""

    exit_status = 1


class InputError(Error, ValueError):
    """A setting, a file, a model or a token is wrong, and the user can mend it."""

    exit_status = 2


class ProtocolError(Error):
    """The peer sent a message that breaks the wire contract."""


class TryAgain(Error):
    """The link broke or the master is not ready, and a new connection may succeed."""


class Unreachable(Error):
    """The master did not answer for as long as the worker was willing to wait."""


class Diverged(Error):
    """Training produced infinity or NaN."""


class RunEnded(Error):
    """`step()` was called after the run's last round. A `with` block ends quietly on it."""


class RunStopped(SystemExit):
    """The run was stopped on purpose and can be resumed, so the process exits quietly."""
