"""Changes that happen whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import fields
from typing import TypeVar

from nri_plugin.engine.containers import ContainerIndex

T = TypeVar("T")


class Transaction:
    """If its block raises, or without `commit`, the roster and its ledger go back to what they were."""

    __slots__ = ("_commit", "_log", "_outer", "_roster", "_start")

    def __init__(self, roster: ContainerIndex, *, commit: bool = True) -> None:
        self._roster, self._commit, self._outer = roster, commit, roster.undo_log

    def __enter__(self) -> None:
        self._log = self._roster.undo_log = [] if self._outer is None else self._outer
        self._start = len(self._log)

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if kind or not self._commit:
            self._undo()
        self._roster.undo_log = self._outer

    def _undo(self) -> None:
        roster = self._roster
        roster.undo_log = None
        while len(self._log) > self._start:
            live, was = self._log.pop()
            if was is None:
                roster.remove(live)
            else:
                for field in fields(live):
                    setattr(live, field.name, getattr(was, field.name))
                roster.add(live)


@contextmanager
def replacing_parts(owner: object, *, commit: bool = True) -> Iterator[None]:
    """If the block raises, or without `commit`, `owner` gets back the parts that it had before."""
    parts, undo = dict(vars(owner)), True
    try:
        yield
        undo = not commit
    finally:
        if undo:
            vars(owner).update(parts)


@contextmanager
def scratch(owner: object) -> Iterator[None]:
    """The block works on copies of `owner`'s collections, and of the collections inside those."""
    with replacing_parts(owner, commit=False):
        vars(owner).update({name: _copy_collections(part) for name, part in vars(owner).items()})
        yield


def _copy_collections(value: T) -> T:
    if not isinstance(value, dict | list | set):
        return value
    twin = copy(value)
    if isinstance(twin, dict):
        for key, item in twin.items():
            if isinstance(item, dict | list | set):
                twin[key] = _copy_collections(item)
    return twin
