"""Frozen dataclasses that are quick to make, for those that a reply waits for."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, cast, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value(cls: type[T]) -> type[T]:
    """A dataclass that the type checker keeps frozen. `frozen=True` would cost a call for each field."""
    made: Any = dataclass(slots=True, unsafe_hash=True)(cls)
    # With these, a frozen dataclass can extend it, and be copied.
    made.__dataclass_params__.frozen, made.__getstate__, made.__setstate__ = True, _get_state, _set_state
    return cast(type[T], made)


def _get_state(self: Any) -> list[object]:
    return [getattr(self, each.name) for each in fields(self)]


def _set_state(self: Any, state: list[object]) -> None:
    for each, item in zip(fields(self), state, strict=True):
        object.__setattr__(self, each.name, item)
