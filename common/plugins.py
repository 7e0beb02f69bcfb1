"""Runs the files named by --plugin, which register a user's own methods and compressors."""

import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from ef21.common.errors import InputError

_loaded: set[Path] = set()


def load(paths: Iterable[Path | str] | None) -> None:
    """Import each file, once per process."""
    for path in map(Path, paths or ()):
        if (source := path.resolve()) not in _loaded:
            _run(source, shown=path)
            _loaded.add(source)


def _run(source: Path, shown: Path) -> None:
    if not source.is_file():
        raise InputError(f"the plugin {shown} is not a file")
    # A name of its own, so that a plugin called random.py shadows nothing.
    name = f"ef21_plugin_{len(_loaded)}"
    spec = importlib.util.spec_from_file_location(name, source)
    if source.suffix != ".py" or spec is None or spec.loader is None:
        raise InputError(f"the plugin {shown} must be a Python file, ending in .py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"the plugin {shown} failed{_explain(error, source)}") from error


def _explain(error: BaseException, source: Path) -> str:
    """The plugin's own last line in the traceback, and the cause."""
    if isinstance(error, SyntaxError) and error.filename == str(source):
        return f" at line {error.lineno}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(source)]
    cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return f" at line {lines[-1]}: {cause}" if lines else f": {cause}"
