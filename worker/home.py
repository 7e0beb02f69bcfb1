"""What a worker keeps on its own disk."""

from pathlib import Path

from ef21.common.errors import Error
from ef21.common.ledger import Ledger
from ef21.common.run_folder import RunFolder
from ef21.worker import saved_state


class Home:
    """A folder for the state that a stop saves and, with `results`, a ledger and the model."""

    def __init__(self, path: Path, *, results: bool) -> None:
        self.folder = RunFolder.claim(path)
        self.keeps_results = results
        try:
            self.record = saved_state.read_record(self.folder)
            """Who the worker was, if it was stopped here before."""
            if results and self.record is None:
                self.folder.require_unused()
            self.ledger = Ledger(self.folder.bandwidth) if results else None
        except (Error, OSError):
            self.folder.release()
            raise

    def close(self) -> None:
        ledger, self.ledger = self.ledger, None
        try:
            if ledger is not None:
                ledger.close()
        finally:
            self.folder.release()
