"""The resolved job: every setting of a run, checked one by one."""

from typing import Annotated, Literal

from pydantic import Field

from ef21.common.limits import MAX_LOCAL_STEPS, MAX_SIMULATED_WORKERS
from ef21.common.settings.section import Section
from ef21.common.settings.task import TaskSettings

LOCAL_METHOD = "ef21-local"

Schedule = Literal["constant", "linear", "cosine", "inverse-sqrt"]


class MethodSettings(Section):
    name: str = "ef21-sgdm"
    """The method, which decides what a worker sends."""
    eta: float = Field(0.1, gt=0, le=1)
    """η, the weight of the new gradient in the momentum."""
    eta_schedule: Literal["constant", "inverse-sqrt"] = "constant"
    """`inverse-sqrt` gives η/√(t+1) at step t."""
    init: Literal["zero", "gradient"] = "zero"
    """`gradient` starts the EF21 family's vectors at the first gradient, sent dense as round 1."""
    uplink: str = "auto"
    """The compressor of a worker's updates."""
    downlink: str = "auto"
    """The compressor of the master's broadcasts, or `exact`."""
    value_bits: Literal[2, 4, 8, 16, 32] | None = None
    """The precision of a value sent; 32 is lossless. Defaults to the compressor's choice."""
    local_steps: Annotated[int, Field(ge=1, le=MAX_LOCAL_STEPS)] | Literal["auto"] = 1
    """H, the steps that each site takes alone in a round, or `auto`. Any but 1 is `ef21-local`."""
    lag: int | None = Field(None, ge=0)
    """Local steps between an update and its broadcast. Up to H/4 by default, by the likeness."""


class StepSettings(Section):
    rule: Literal["sgd", "nesterov", "normalized", "adam", "adamw"] = "sgd"
    """How the estimate ĝ becomes a step. `adam` is torch's AdamW; `adamw` steps further."""
    size: float = Field(0.4, ge=0, le=1e30)
    """γ. Your own loop has no default, and must state it here or as `lr=`."""
    schedule: Schedule = "constant"
    """`linear` and `cosine` fall to zero at `rounds`. `inverse-sqrt` gives γ/√(t+1)."""
    warmup: int = Field(0, ge=0)
    """Rounds of linear warm-up before the schedule starts."""
    weight_decay: float = Field(0.0, ge=0, le=1e30)
    """λ, decoupled under every rule: each step first multiplies x by 1 − γλ."""
    beta: float = Field(0.999, gt=0, lt=1)
    """β, the decay of the second moment under `adam` and `adamw`."""
    epsilon: float = Field(1e-8, gt=1e-30, le=1)
    """ε in their denominator."""
    fade: float = Field(0.0, ge=0, le=1)
    """What every g_i, g and ĝ lose in a step. Defaults to 0.01 under `adam`, 0.03 under `adamw`."""

    @property
    def adaptive(self) -> bool:
        """Each weight's step is rescaled, so small entries of ĝ matter as much as large ones."""
        return self.rule in ("adam", "adamw")

    @property
    def proportional(self) -> bool:
        """The step grows with the gradient."""
        return self.rule in ("sgd", "nesterov")

    @property
    def recovers_gradient(self) -> bool:
        """The step needs the round's own gradient, which it takes from the change in ĝ."""
        return self.rule in ("nesterov", "adam")


class ClusterSettings(Section):
    weights: Literal["equal", "samples"] = "equal"
    """Whether workers count equally in the mean, or by the sizes of their shards."""
    balance: bool = False
    """Fit each worker's batch and bytes to its speed."""
    fix_batch_norm: bool = True
    """Move to fixed, shared BatchNorm statistics if the sites' own differ."""
    scale_limit: float = Field(100.0, gt=1)
    """How many times larger than all others a site's gradient may be before it is refused."""
    deadline: float | None = Field(None, gt=0)
    """Seconds after which a round closes without its stragglers."""
    quorum: float = Field(0.5, gt=0, le=1)
    """The fraction of the workers that a round needs at its deadline."""
    participation: float = Field(1.0, gt=0, le=1)
    """The fraction of the workers that is drawn for each round."""
    grace: float = Field(20.0, ge=1)
    """Seconds of silence after which a worker counts as gone."""
    patience: float = Field(120.0, ge=1)
    """Seconds that a master waits once all workers are gone, and a worker for its master."""
    checkpoint_seconds: float = Field(30.0, gt=0)
    """Seconds between checkpoints."""


class Job(Section):
    preset: Literal["paper"] | None = None
    """Algorithm 1 as printed: a dense first gradient, float32, an exact downlink, a constant γ."""
    workers: int = Field(4, ge=1, le=MAX_SIMULATED_WORKERS)
    """How many must join before the first round; more may later. A cluster takes up to 1,024."""
    rounds: int | None = Field(None, ge=1, lt=1 << 32)
    """The run's length in steps. Without it, your own loop trains until its workers close."""
    seed: int = Field(0, ge=0, lt=1 << 63)
    """Fixes the bits on the same machines, unless membership, balance or a deadline intervenes."""
    task: TaskSettings = TaskSettings()
    method: MethodSettings = MethodSettings()
    step: StepSettings = StepSettings()
    cluster: ClusterSettings = ClusterSettings()

    @property
    def local(self) -> bool:
        """Each site steps by its own optimizer, and sends how far that has moved it."""
        return self.method.name == LOCAL_METHOD

    @property
    def shared_step(self) -> StepSettings:
        """How x moves. Under local steps, `step` describes the sites' own optimizer instead."""
        return StepSettings(rule="nesterov") if self.local else self.step

    def ends_by(self, number: int) -> bool:
        return self.rounds is not None and number >= self.rounds
