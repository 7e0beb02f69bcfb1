"""Judging a round's updates against each other: their scale, and the step that they expect."""

import math

from ef21.common.errors import InputError
from ef21.server.core.roster import Member
from ef21.server.core.updates import HeldUpdate

_LEAST_USUAL_NORM = 1.0
"""A model may fit one site's data so well that any other's gradient is many times larger."""
_MOST_LOSS_RATIO = 1000.0
"""Larger labels, or a loss that is summed over a larger batch, may explain this much more."""


def outliers(
    norms: dict[str, tuple[float, float]], peaks: tuple[float, float], limit: float
) -> tuple[dict[str, InputError], tuple[float, float]]:
    """Return the sites whose gradients would drown the others', with the cause, and new `peaks`.

    The yardstick is the largest gradient that the run has accepted, since a late joiner's are as
    large as the founders' once were. The lower half of a round is always accepted. Features in
    other units leave the biases' gradient as it is, while a larger loss scales it with the rest.
    """
    ascending = sorted((pair, name) for name, pair in norms.items() if pair[0])
    trusted = (len(ascending) + 1) // 2 if len(ascending) > 1 or not peaks[0] else 0
    (peak, bias_peak), refused = peaks, {}
    for place, ((norm, bias), name) in enumerate(ascending):
        excuse = min(max(bias / bias_peak, 1), _MOST_LOSS_RATIO) if bias_peak else _MOST_LOSS_RATIO
        if place < trusted or norm <= limit * max(peak * excuse, _LEAST_USUAL_NORM):
            peak, bias_peak = max(peak, norm), max(bias_peak, bias)
            continue
        refused[name] = InputError(
            f"the gradient of {name} has the norm {norm:.3g}, and no other in this run has been "
            f"above {peak:.3g}. Check the units of its features and labels, and the scale of its "
            f"loss; if they are right, clip the gradient or raise cluster.scale_limit ({limit:g})"
        )
    return refused, (peak, bias_peak)


def leader(held: dict[str, HeldUpdate], members: dict[str, Member], skippers: set[str]) -> str:
    """The longest-standing member among those whose updates are the most recent.

    `skippers` skipped their last batch. Many loops then skip the scheduler's step too, which the
    worker makes up for within a round. Until then it neither leads nor dissents.
    """
    best, best_claim = "", (0, False)
    for name in members:
        if name in held and (claim := (held[name].round, name not in skippers)) > best_claim:
            best, best_claim = name, claim
    return best


def dissenters(
    first: str, held: dict[str, HeldUpdate], members: dict[str, Member], skippers: set[str]
) -> dict[str, InputError]:
    """The workers who expect another step than the leader, `first`, does, each with the cause."""
    terms = _terms(adopted := held[first])
    found: dict[str, InputError] = {}
    for name, update in held.items():
        if _terms(update) == terms:
            continue
        both_in_step = members[name].in_step and members[first].in_step and name not in skippers
        comparable = both_in_step or update.scheduler_steps == adopted.scheduler_steps
        if update.round == adopted.round and comparable and not _close(update, adopted):
            found[name] = InputError(
                f"the schedules disagree in round {update.round}: {_expectation(name, update)}, "
                f"but {_expectation(first, adopted)}. Give every worker the same schedule and "
                "step it once per round; one that follows local epochs or losses will differ"
            )
    return found


def _terms(update: HeldUpdate) -> list[float]:
    return [*update.step_sizes, *update.weight_decays, update.eta]


def _close(one: HeldUpdate, other: HeldUpdate) -> bool:
    pairs = zip(_terms(one), _terms(other), strict=True)
    return all(math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-12) for a, b in pairs)


def _expectation(name: str, update: HeldUpdate) -> str:
    text = f"{name} has lr {', '.join(f'{size:.6g}' for size in update.step_sizes[:8])}"
    if any(update.weight_decays):
        text += f" and weight decay {', '.join(f'{d:.6g}' for d in update.weight_decays[:8])}"
    if update.eta:
        text += f" and momentum {1 - update.eta:.6g}"
    return f"{text} after {update.scheduler_steps} scheduler steps"
