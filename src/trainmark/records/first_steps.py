"""What a script computed in its first steps, from fixed seeds. The worker reads this module."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Parameter:
    """Each series has an entry for each of its updates. A sketch keeps distances."""

    name: str
    shape: list[int]
    weights: list[float]  # sketch, before the first update
    norms: list[float]  # of its gradients; 0 where it had none
    gradients: list[list[float]]  # sketches
    updates: list[list[float]]  # sketches, without the elements whose gradient is mere rounding
    settings: list[int]  # places in FirstSteps.settings


@dataclass(frozen=True, kw_only=True)
class FirstSteps:
    precision: str = "float32"  # the coarsest that was in use
    samples: list[float] = field(default_factory=list)  # of each step, over all ranks
    passes: int = 0  # backward passes of the first step, over all ranks
    loaded: int | None = None  # samples in the loader's first batch
    losses: list[float] = field(default_factory=list)
    unclipped: list[float] = field(default_factory=list)  # norms of all gradients, if it clips
    batches: list[dict[str, str]] = field(default_factory=list)  # a digest of each input
    marks: list[str] = field(default_factory=list)  # one in common shows the same samples
    sizes: list[dict[str, float]] = field(default_factory=list)  # each input's root mean square
    draws_in_model: str = ""  # digest of the random draws from a forward to a backward pass
    draws_between: str = ""  # and of the others
    modes: dict[str, bool] = field(default_factory=dict)  # whether each dropout or norm trains
    keeps_gradients: bool | None = None  # from the first step into the second
    ranks_agree: bool | None = None  # on their last update
    parameters: list[Parameter] = field(default_factory=list)
    settings: list[dict[str, float]] = field(default_factory=list)  # of the optimizers
