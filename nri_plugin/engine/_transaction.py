"""Changes that happen whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import fields
from typing import TypeVar

from nri_plugin.engine.roster import Roster

T = TypeVar("T")


@contextmanager
def transaction(roster: Roster, *, commit: bool = True) -> Iterator[None]:
    """If the block raises, or without `commit`, the roster and its ledger go back to what they were."""
    outer = roster.undo_log
    log = roster.undo_log = [] if outer is None else outer
    start, undo = len(log), True
    try:
        yield
        undo = not commit
    finally:
        roster.undo_log = None
        while undo and len(log) > start:
            live, was = log.pop()
            if was is None:
                roster.remove(live)
            else:
                for field in fields(live):
                    setattr(live, field.name, getattr(was, field.name))
                roster.add(live)
        roster.undo_log = outer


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
