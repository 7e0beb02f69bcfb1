"""A user's torch optimizer as the one that a site runs alone between rounds."""

import io
import pickle
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ef21.common.algorithm import schedules
from ef21.common.errors import InputError
from ef21.common.protocol.spans import as_bytes, as_tensor
from ef21.common.settings.job import Job
from ef21.worker.adapters.local_steps import Evaluation

_KEY = "optimizer"
_SCRIPTED = ("lr", "initial_lr", "momentum", "betas", "weight_decay")
"""A resumed script and its schedulers set these again, and count on finding their first values."""


class OwnOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.proportional = isinstance(optimizer, torch.optim.SGD)

    def step(self, batch: Evaluation, job: Job, done: int, factor: float) -> None:
        with self._scaled(factor * schedules.step_factor(job.step, done, job.rounds)):
            if batch.closure is None:
                batch()
                self.optimizer.step()
            else:
                self.optimizer.step(batch)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's own, but the list of groups stays the one that the wrapper holds."""
        groups = self.optimizer.param_groups
        self.optimizer.load_state_dict(state_dict)
        groups[:], self.optimizer.param_groups = self.optimizer.param_groups, groups

    def state(self) -> dict[str, Tensor]:
        saved = self.optimizer.state_dict()
        groups = [_plain(group, but=_SCRIPTED) for group in saved["param_groups"]]
        state = {key: _plain(own) for key, own in saved["state"].items()}
        torch.save(saved | {"param_groups": groups, "state": state}, file := io.BytesIO())
        return {_KEY: as_tensor(file.getvalue())}

    def load_state(self, state: dict[str, Tensor]) -> None:
        name, groups = type(self.optimizer).__name__, self.optimizer.param_groups
        try:
            saved = torch.load(io.BytesIO(as_bytes(state.pop(_KEY))), "cpu", weights_only=True)
            for group, current in zip(saved["param_groups"], groups, strict=True):
                group.update({key: current[key] for key in _SCRIPTED if key in current})
            self.load_state_dict(saved)
        except (KeyError, ValueError, pickle.UnpicklingError) as error:
            raise InputError(f"the saved state does not fit this {name}: {error}") from None

    @contextmanager
    def _scaled(self, factor: float) -> Iterator[None]:
        groups = [g for g in self.optimizer.param_groups if g.get("lr")] if factor != 1 else []
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * factor
        try:
            yield
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate


def _plain(values: Any, but: Collection[str] = ()) -> Any:
    """With Python's numbers for NumPy's, which torch refuses to load."""
    if isinstance(values, dict):
        return {key: _plain(value) for key, value in values.items() if key not in but}
    return values.item() if isinstance(values, np.generic) else values
