"""Reads the few fields that we need out of a manifest, naming the path of any that is wrong."""

from collections.abc import Iterator
from typing import Any, TypeVar

from nri_plugin.support.documents import describe_text
from nri_plugin.support.text import BadInput, quote

T = TypeVar("T")

_TYPE_NAMES: dict[type, str] = {dict: "a mapping", list: "a list", str: "a single value"}


class Fields:
    """One mapping in a manifest. A field that is absent or null reads as empty."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.path = path
        self._value: dict[str, Any] = _expect(value, dict, path or "each document")

    def __bool__(self) -> bool:
        return bool(self._value)

    def __contains__(self, key: str) -> bool:
        return self._get(key) is not None

    def names(self) -> list[str]:
        return list(self._value)

    def holds(self, key: str) -> bool:
        """Whether a list of that name is anywhere inside it."""
        return _holds(self._value, key)

    def section(self, key: str) -> "Fields":
        return Fields(self._get(key), self.path_of(key))

    def sections(self, key: str) -> list["Fields"]:
        return list(self.each(key))

    def each(self, key: str, skip_empty: bool = False) -> Iterator["Fields"]:
        """Yield the `sections` one at a time, for a list that may be long."""
        path = self.path_of(key)
        for index, item in enumerate(_expect(self._get(key), list, path)):
            if not (skip_empty and item in (None, {})):
                yield Fields(item, f"{path}[{index}]")

    def text(self, key: str) -> str:
        return _expect(self._get(key), str, self.path_of(key)).strip()

    def texts(self, key: str) -> dict[str, str]:
        """Read a mapping of names to single values, such as labels."""
        inner = self.section(key)
        return {
            name.strip(): _expect(value, str, inner.path_of(name)) for name, value in inner._value.items()
        }

    def list_of_texts(self, key: str) -> tuple[str, ...]:
        path = self.path_of(key)
        return tuple(_expect(each, str, path).strip() for each in _expect(self._get(key), list, path))

    def count(self, key: str, default: int) -> int:
        text = self.text(key).removesuffix(".0")
        if text and not (text.isdecimal() and len(text) <= 10):
            raise BadInput(f"{self.path_of(key)} must be a whole number, not {quote(text)}")
        return int(text) if text else default

    def allow_only(self, *keys: str) -> None:
        for key in self._value:
            if key not in keys:
                raise BadInput(f"{self.path} has the unknown key {quote(key)}: use one of {', '.join(keys)}")

    def path_of(self, key: str) -> str:
        return f"{self.path}.{key[:64]}" if self.path else key

    def _get(self, key: str) -> Any:
        if key not in self._value:
            # Kubernetes would reject this spelling, and to skip it would give a wrong plan in silence.
            for other in self._value:
                if other.strip().lower() == key.lower():
                    raise BadInput(f"{self.path_of(key)} is misspelled as {quote(other)}")
        return self._value.get(key)


def _holds(value: Any, key: str) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get(key), list) or any(_holds(each, key) for each in value.values())
    return isinstance(value, list) and any(_holds(each, key) for each in value if each)


def _expect(value: Any, type_: type[T], path: str) -> T:
    if value is None:
        return type_()
    if isinstance(value, int | float):  # only in the API's JSON: files are read as text
        value = str(value).lower()
    if not isinstance(value, type_):
        found = describe_text(value) if isinstance(value, str) else _TYPE_NAMES[type(value)]
        raise BadInput(f"{path} must be {_TYPE_NAMES[type_]}, not {found}")
    return value
