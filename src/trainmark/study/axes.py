"""The parts of the config that name axes: a grid, an exclusion, a baseline."""

# ruff: noqa: RUF012 (pydantic copies the defaults)

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)

from trainmark.sections import Count, Fraction, Positive, Section, Several, Whole, Word, tidy_key
from trainmark.spec.cell import (
    AXES,
    DOTTED,
    OF_COMMANDS,
    REPLICA_BATCH,
    CompileMode,
    Framework,
    Loop,
    Precision,
    RnnKernel,
    Strategy,
)
from trainmark.spec.errors import suggestion
from trainmark.spec.run import Implementation, OptimizerName, Schedule


def number_or(word: str) -> Callable[[Any, Any], Any]:
    """Anything but the word gets the number's error alone, and not one for each alternative."""
    counts: TypeAdapter[int] = TypeAdapter(Count)
    return lambda value, _: word if tidy_key(value) == word else counts.validate_python(value)


class OptimizerConfig(Section):
    name: Word[OptimizerName] = "sgd"
    learning_rate: Positive | None = None
    momentum: Annotated[Fraction, Field(lt=1)] = 0.0
    reference_batch: Count | None = None
    drop_after: Several[Count] = []
    drop_factor: Positive = 0.1
    weight_decay: Fraction | None = None
    clip_norm: Positive | None = None
    warmup_steps: Whole = 0
    schedule: Word[Schedule] = "constant"
    implementation: Word[Implementation] | None = None

    @model_validator(mode="after")
    def _own_takes_no_settings(self) -> Self:
        given = sorted(self.model_dump(exclude={"name"}, exclude_defaults=True))
        if self.name == "model" and given:
            raise ValueError(f"the model's own optimizer keeps its {given[0]}. Remove that key.")
        return self


def _dotted_axis(written: str) -> str | None:
    """What follows `args.`, `lora.` or `env.` is the user's own name, and keeps its spelling."""
    first, _, rest = written.strip().partition(".")
    if (kind := tidy_key(first)) in OF_COMMANDS and not rest:
        return kind
    if kind not in DOTTED or not rest:
        return None
    if kind == "env" and not re.fullmatch(r"[A-Za-z_]\w*", rest, re.ASCII):
        raise ValueError(f"'{rest}' cannot be the name of an environment variable.")
    return f"{kind}.{OptimizerConfig.name_of(rest) if kind == 'optimizer' else rest}"


def _axis(name: str) -> str:
    axis = _dotted_axis(name) or name.strip().lower()
    if "." not in axis and axis not in (*AXES, *OF_COMMANDS, REPLICA_BATCH):
        raise ValueError(f"unknown axis '{axis}'. {suggestion(axis, AXES)}")
    return axis


Axis = Annotated[str, AfterValidator(_axis)]
Batch = Annotated[Count | Literal["max"], WrapValidator(number_or("max"))]
# A comma belongs to the value here, as in OMP_PLACES.
Levels = Annotated[list[JsonValue], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


class Selector(Section):
    """Values of some axes. It matches the cells that have one of the values on each."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Levels] = Field(init=False)  # the dotted axes

    network: Several[str] | None = None
    device: Several[str] | None = None
    batch: Several[Batch] | None = None
    replica_batch: Several[Count] | None = None
    framework: Several[Word[Framework]] | None = None
    precision: Several[Word[Precision]] | None = None
    jit: Several[bool] | None = None
    strategy: Several[Word[Strategy]] | None = None
    rnn_kernel: Several[Word[RnnKernel]] | None = None
    loop: Several[Word[Loop]] | None = None
    accumulate: Several[Count] | None = None
    checkpointing: Several[bool] | None = None
    compile_mode: Several[Word[CompileMode]] | None = None

    @property
    def dotted(self) -> dict[str, list[JsonValue]]:
        return self.__pydantic_extra__

    @classmethod
    def name_of(cls, key: object) -> str:
        return _dotted_axis(str(key)) or super().name_of(key)

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, raw: Any) -> Any:
        """`args: {width: [1, 2]}` is `args.width: [1, 2]`, as --config writes it."""
        if not isinstance(raw, dict):
            return raw
        nested = [key for key in raw if tidy_key(key) in DOTTED and isinstance(raw[key], dict)]
        flat = {f"{key}.{name}": value for key in nested for name, value in raw[key].items()}
        return {key: value for key, value in raw.items() if key not in nested} | flat

    @model_validator(mode="after")
    def _names_are_text(self) -> Self:
        """YAML reads some hashes as numbers, and then loses their leading zeros."""
        for axis in OF_COMMANDS:
            for value in self.dotted.get(axis, ()):
                if not isinstance(value, str):
                    raise ValueError(f"{axis}: {value!r} is not text. Put it in quotes.")
        return self

    @model_validator(mode="after")
    def _optimizer_values(self) -> Self:
        for axis, values in self.dotted.items():
            if (key := axis.removeprefix("optimizer.")) != axis:
                try:
                    values[:] = [getattr(OptimizerConfig(**{key: v}), key) for v in values]  # type: ignore[arg-type]
                except ValidationError as error:
                    problem = error.errors()[0]
                    raise ValueError(f"{axis}: {problem['input']!r}: {problem['msg']}.") from None
        return self
