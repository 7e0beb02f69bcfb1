"""A method's flat vectors as the state that torch's optimizers keep for each parameter."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ef21.common.errors import InputError
from ef21.worker.adapters.binding import Binding

State = Mapping[Tensor, dict[str, Tensor]]


def views(binding: Binding, vectors: Mapping[str, Tensor]) -> State:
    """Of those that have an entry for each weight."""
    state: State = {parameter: {} for parameter in binding.parameters}
    for name, vector in vectors.items():
        if vector.shape == binding.x.shape:
            pieces = binding.manifest.layout.split(vector)
            for parameter, piece in zip(binding.parameters, pieces, strict=True):
                state[parameter][name] = piece.view(parameter.shape)
    return state


def copy_into(state: State, groups: list[dict[str, Any]], saved: dict[str, Any]) -> None:
    """Fill the views from a `state_dict`, which is checked whole first."""
    saved_groups = saved["param_groups"]
    if [len(g["params"]) for g in groups] != [len(g["params"]) for g in saved_groups]:
        raise InputError("the state_dict has other parameter groups than this optimizer")
    parameters = (parameter for group in groups for parameter in group["params"])
    keys = (key for group in saved_groups for key in group["params"])
    pairs: list[tuple[Tensor, Tensor]] = []
    for parameter, key in zip(parameters, keys, strict=True):
        for name, view in state.get(parameter, {}).items():
            value = saved["state"].get(key, {}).get(name)
            if value is None or value.shape != view.shape or not value.isfinite().all():
                raise InputError(
                    f"the state_dict has no finite {name!r} of shape {list(view.shape)} for "
                    f"parameter {key}; it must come from ef21, with this model and method"
                )
            pairs.append((view, value))
    for view, value in pairs:
        view.copy_(value)
