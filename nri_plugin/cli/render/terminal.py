"""Writes to the user's terminal, whatever its encoding, keeping users' text as text."""

import io
import json
import sys
import textwrap
from typing import TYPE_CHECKING

import msgspec

from nri_plugin.formats.status import encode
from nri_plugin.support.text import plain

if TYPE_CHECKING:
    from rich.console import Console


def console() -> "Console":
    """Return standard output. Strings are printed as they are: no markup, no emoji codes, no wrapping."""
    from rich.console import Console

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def wrap(text: str, width: int, lead: str = "") -> str:
    """Return `text` made plain and wrapped, hanging from `lead`."""
    return textwrap.fill(
        plain(text),
        max(width, len(lead) + 20),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_on_hyphens=False,
    )


def print_json(document: object) -> None:
    text = msgspec.json.format(encode(document), indent=2).decode()
    # The standard library is far slower, but it writes ASCII alone, which suits any terminal.
    print(text if text.isascii() else json.dumps(json.loads(text), indent=2))


def complain(text: str) -> None:
    print(f"nri-topology: {plain(text)}", file=sys.stderr)
