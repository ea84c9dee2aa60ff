"""From loaded documents to typed structs, forgiving case and space in values but not in keys."""

from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from nri_plugin.support.text import BadInput, quote, suggest

T = TypeVar("T")

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_MAX_PROBLEMS = 8

_describe = cache(inspect.type_info)


def convert(document: Any, into: type[T]) -> T:
    """Return the data as the given type.

    Raises BadInput with every unknown key and word, or the first bad value.
    """
    problems: list[str] = []
    tidy = _tidy(document, _describe(into), "", problems)  # type: ignore[arg-type]
    if problems:
        raise BadInput("; ".join(problems))
    try:
        return msgspec.convert(tidy, into, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(str(error).replace("`$.", "`").replace("`$[", "`[")) from None


def _tidy(value: Any, expected: inspect.Type, path: str, problems: list[str]) -> Any:
    if len(problems) >= _MAX_PROBLEMS:
        return value
    if isinstance(value, str):
        return _tidy_word(value.strip(), expected, path, problems)
    match value, expected:
        case dict(), inspect.StructType():
            fields = {field.encode_name: field.type for field in expected.fields}
            tidy = {}
            for key, item in value.items():
                where = f"{path}.{key}" if path else key
                if len(problems) >= _MAX_PROBLEMS:
                    break
                if key not in fields:
                    problems.append(f"unknown key {quote(where)}: {suggest(key, fields)}")
                elif item is not None:
                    tidy[key] = _tidy(item, fields[key], where, problems)
            return tidy
        case dict(), inspect.DictType():
            return {
                key.strip(): item.strip() if isinstance(item, str) else item or ""
                for key, item in value.items()
            }
        case list(), inspect.CollectionType():
            return [_tidy(item, expected.item_type, f"{path}[{i}]", problems) for i, item in enumerate(value)]
        case _, inspect.Metadata():
            return _tidy(value, expected.type, path, problems)
    return value


def _tidy_word(word: str, expected: inspect.Type, path: str, problems: list[str]) -> Any:
    choices: dict[str, Any]
    match expected:
        case inspect.Metadata():
            return _tidy_word(word, expected.type, path, problems)
        case inspect.UnionType():
            return int(word) if word.isascii() and word.isdigit() and len(word) < 10 else word.lower()
        case inspect.CollectionType(item_type=inspect.StrType()):
            return word.replace(",", " ").split()
        case inspect.BoolType():
            choices = BOOLEANS
        case inspect.EnumType():
            choices = {member.value.lower(): member.value for member in expected.cls}
        case _:
            return word
    if word.lower() not in choices:
        problems.append(f"{path} cannot be {quote(word)}: use one of {', '.join(choices)}")
    return choices.get(word.lower())
