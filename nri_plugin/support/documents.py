"""YAML and JSON from users, read within limits.

Every scalar but null is read as text, so `1.10` stays a label's value and `010` is not octal.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import yaml

from nri_plugin.support.text import BadInput, describe_size, quote

MAX_DEPTH = 32
_MAX_VALUES = 5_000_000  # more than 64 MiB of real manifests have

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
# Editors do not show these, and the parser does not name them.
_UNSEEN = {
    b"\n\t": "indent with spaces, not tabs",
    b"\xc2\xa0": "replace its no-break spaces with plain ones",
}
_JSON = msgspec.json.Decoder(float_hook=str)
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def load_documents(source: bytes | str, limit: int, *, lenient: bool = False) -> list[Any]:
    """Return the documents in `source` that are not empty. `limit` is in bytes, with aliases expanded.

    `lenient` is for other tools' files: where a key is given twice the last wins, as in those tools.
    """
    return list(stream_documents(source, limit, lenient=lenient))


def stream_documents(source: bytes | str, limit: int, *, lenient: bool = False) -> Iterator[Any]:
    """Yield what `load_documents` returns, parsing each document only when it is asked for."""
    data = source.encode(errors="replace") if isinstance(source, str) else source
    if len(data) > limit:
        raise BadInput(f"it is larger than the limit of {describe_size(limit)}")
    # Tiny values cost far more than their bytes, and their punctuation counts them before any is built.
    if len(data) > _MAX_VALUES and sum(map(data.count, (b",", b"[", b"{", b"- "))) > _MAX_VALUES:
        raise BadInput(f"it has more than the limit of {_MAX_VALUES:,} values; split it")
    try:
        yield from (document for document in _parse(data, limit, lenient) if document is not None)
    except RecursionError:
        raise BadInput(_TOO_DEEP) from None
    except (yaml.YAMLError, UnicodeError) as error:
        detail = " ".join(str(error).replace('in "<byte string>",', "at").split())
        if "maximum nesting depth" in detail:  # the parser looks ahead, and has a limit of its own
            raise BadInput(_TOO_DEEP) from None
        raise BadInput(f"it is not valid YAML: {detail}{_hints(data)}") from None


def load_document(source: bytes | str, limit: int, *, lenient: bool = False) -> Any:
    """Return the one document in `source`, or None."""
    documents = load_documents(source, limit, lenient=lenient)
    if len(documents) > 1:
        raise BadInput(f"it holds {len(documents)} YAML documents; join them into one")
    return documents[0] if documents else None


def describe_text(text: str) -> str:
    """Describe text that stands where structure belongs. One wrong character can turn a mapping into text."""
    return f"a single value ({quote(text)}){_hints(text.encode(errors='replace'))}"


def _hints(data: bytes) -> str:
    return "".join(f"; {hint}" for unseen, hint in _UNSEEN.items() if unseen in data)


def _parse(data: bytes, limit: int, lenient: bool) -> Iterable[Any]:
    # JSON is YAML too, but its own parser is some twenty times faster.
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return [_as_text(_JSON.decode(data), 0)]
    return _Builder(data, limit, lenient).documents()


def _as_text(value: Any, depth: int) -> Any:
    """Turn scalars into text in place, since a copy of a large document takes hundreds of megabytes."""
    if isinstance(value, str) or value is None:
        return value
    if not isinstance(value, dict | list):
        return str(value).lower()
    if depth >= MAX_DEPTH:
        raise BadInput(_TOO_DEEP)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if not isinstance(item, str):
            value[key] = _as_text(item, depth + 1)
    return value


class _Builder:
    """Builds values from the parser's events, so that a limit stops it before the harm is done."""

    def __init__(self, data: bytes, limit: int, lenient: bool) -> None:
        self._events: Iterator[Any] = yaml.parse(data, yaml.CBaseLoader)
        self._limit, self._lenient = limit, lenient
        self._size = 0
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # name -> value, size, height

    def documents(self) -> Iterator[Any]:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        return (self._value(next(self._events), 0)[0] for _ in starts)

    def _value(self, event: Any, depth: int) -> tuple[Any, int]:
        """Return the value that starts with `event`, and how many levels it has."""
        size_before = self._size
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value, height = None if not event.style and event.value in _NULLS else event.value, 0
            self._size += len(event.value) or 1
        elif isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        elif depth >= MAX_DEPTH:
            raise BadInput(_TOO_DEEP)
        else:
            items, height = [], 1
            self._size += 1
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                item, below = self._value(inner, depth + 1)
                items.append(item)
                height = max(height, below + 1)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            value = items if is_list else _mapping(items, event.start_mark.line + 1, self._lenient)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size_before, height
        return value, height

    def _alias(self, event: Any, depth: int) -> tuple[Any, int]:
        if event.anchor not in self._anchors:
            raise BadInput(f"the alias {quote(event.anchor)} has no complete anchor before it")
        value, size, height = self._anchors[event.anchor]
        self._size += size
        if self._size > self._limit:
            raise BadInput(f"its aliases expand past the limit of {describe_size(self._limit)}")
        if depth + height > MAX_DEPTH:
            raise BadInput(_TOO_DEEP)
        return value, height


def _mapping(items: list[Any], line: int, lenient: bool) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str):
            raise BadInput(f"a key of the mapping at line {line} is not text")
        if key == "<<":
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise BadInput(f"the mapping at line {line} merges something that is not a mapping")
                merged |= {name: item for name, item in base.items() if name not in merged}
        elif key in own and not lenient:
            raise BadInput(f"the mapping at line {line} has the key {quote(key)} twice")
        else:
            own[sys.intern(key)] = value  # manifests repeat a few keys endlessly
    return merged | own if merged else own
