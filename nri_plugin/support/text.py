"""Words for people: errors in input, quoting, counts and sizes."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass


def plain(text: str) -> str:
    """Return `text` on one line, with escape codes and other invisible characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class BadInput(ValueError):
    """Something that a user wrote cannot be used. The message names the cause."""


def quote(text: object) -> str:
    """Return a user's text for a message: short, on one line, with no control characters."""
    shown = str(text)
    return repr(shown if len(shown) <= 64 else shown[:61] + "...")


def suggest(word: str, known: Iterable[str], ending: str = "") -> str:
    """Return the end of a message about an unknown word: the nearest known one, or else all of them."""
    by_lower_case = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(word.strip().lower()[:64], by_lower_case, n=1, cutoff=0.5)
    if nearest:
        return f"did you mean {by_lower_case[nearest[0]] + ending!r}?"
    return f"use one of {', '.join(by_lower_case.values())}"


def describe_size(size: int) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{round(size / (1 << shift), 1):g} {unit}"
    return f"{size} bytes"
