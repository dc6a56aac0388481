"""The parts of the config that several packages read. Values are taken as people type them."""

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from trainmark.spec.errors import suggestion

Item = TypeVar("Item")
SEQUENCE_LENGTH = 128


def tidy_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_").replace("color", "colour")


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number.")
    # YAML reads 1e3 as text, for want of a dot and a sign.
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d*)?[eE][-+]?\d+\s*", value):
        return float(value)
    return value


Word = Annotated[Item, BeforeValidator(_lowered)]
Several = Annotated[list[Item], BeforeValidator(_as_list)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Seed = Annotated[Whole, Field(lt=2**30)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, raw: Any) -> Any:
        """Forgive a key's case and hyphens; a key with no value takes its default."""
        if not isinstance(raw, dict):
            return raw
        tidy = {}
        for key, value in raw.items():
            if (name := cls.name_of(key)) in tidy:
                raise ValueError(f"duplicate key '{key}'. Keep one of them.")
            tidy[name] = value
        return {name: value for name, value in tidy.items() if value is not None}

    @classmethod
    def name_of(cls, key: object) -> str:
        if (name := tidy_key(key)) not in cls.model_fields:
            raise ValueError(f"unknown key '{key}'. {suggestion(name, cls.model_fields)}")
        return name

    def exactly_one(self, keys: tuple[str, ...]) -> Self:
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) != 1:
            found = f"has both {' and '.join(given)}" if given else "has none of these keys"
            raise ValueError(f"{found}. Set exactly one of {', '.join(keys)}.")
        return self


class Synthetic(Section):
    shape: Annotated[Several[Count], Field(min_length=1)]
    dtype: Word[Literal["float32", "uint8", "int32"]] = "float32"
    classes: Count = 10
    train_samples: Count = 1024
    test_samples: Annotated[int, Field(ge=0)] = 0
    vocabulary: Count = 1000
    seed: Seed = 0


class Dataset(Section):
    path: str | None = None
    synthetic: Synthetic | None = None
    test_fraction: Annotated[Fraction, Field(lt=1)] = 0.2
    split_seed: Seed = 0
    image_size: Annotated[Several[Count], Field(min_length=1, max_length=2)] | None = None
    classes: Whole | None = None  # 0: not labels
    inputs: Several[str] = []
    target: str | None = None
    text: str | None = None
    tokenizer: str | None = None
    sequence_length: Annotated[Count, Field(ge=2)] | None = None
    target_length: Count | None = None
    loss_on: Word[Literal["answers", "all"]] = "answers"
    packing: bool = False
    encoding: str | None = None
    decimal: Word[Literal["point", "comma"]] | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.packing and (self.target or self.target_length):
            raise ValueError("packing is for causal-lm, which has no target. Remove one of them.")
        if self.target and self.target_length:
            raise ValueError(
                "target_length is for seq2seq, which learns the completion. Remove it."
            )
        return self.exactly_one(("path", "synthetic"))

    @property
    def is_text(self) -> bool:
        by_name = (self.path or "").lower().endswith((".txt", ".md", ".jsonl", ".ndjson", ".json"))
        stated = self.text or self.tokenizer or self.sequence_length
        stated = stated or self.packing or self.target_length
        return bool(stated or (by_name and not self.target))
