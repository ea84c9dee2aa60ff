"""Frozen dataclasses that are quick to make, for those that a reply waits for."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value(cls: type[T]) -> type[T]:
    """A dataclass that the type checker keeps frozen. `frozen=True` would cost a call for each field."""
    cls = dataclass(slots=True, unsafe_hash=True)(cls)
    vars(cls)["__dataclass_params__"].frozen = True  # or a frozen dataclass could not extend it
    return cls
