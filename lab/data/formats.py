"""Which reader a `--data` argument needs."""

from pathlib import Path

from ef21.common.errors import InputError
from ef21.common.settings.task import TaskSettings
from ef21.lab.data import digits, images, text
from ef21.lab.data.rows import Dataset


def read(data: str | Path | None, settings: TaskSettings) -> Dataset:
    if data is None:
        return digits.read_digits()
    path = Path(data)
    if path.is_dir():
        return images.read_folder(path)
    if settings.model == "gpt":
        return text.read_text(path), None
    raise InputError(f"cannot read {path}")
