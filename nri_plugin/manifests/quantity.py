"""Kubernetes' quantities, such as `500m`, `1.5Gi` and `2e9`."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from nri_plugin.support.text import BadInput, quote

_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40}))"
    r"(?:[eE](?P<exponent>[+-]?[0-9]{1,3})|(?P<binary>[KMGTPE])i|(?P<decimal>[numkMGTPE]))?"
)
_POWERS_OF_1000 = {"n": -3, "u": -2, "m": -1, "k": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}
_MOST = 2**63 - 1


@lru_cache(maxsize=256)  # pods repeat a few figures, and fractions are slow
def parse_thousandths(text: str) -> int:
    """Parse a quantity into thousandths, rounded up and capped as in Kubernetes. Raises BadInput."""
    match = _QUANTITY.fullmatch(text.strip())
    if not match:
        raise BadInput(f"{quote(text)} is not a quantity such as 2, 500m or 4Gi")
    value = Fraction(match["number"])
    if value < 0:
        raise BadInput(f"{quote(text)} is negative")
    if match["binary"]:
        value *= 1024 ** ("KMGTPE".index(match["binary"]) + 1)
    elif match["decimal"]:
        value *= Fraction(1000) ** _POWERS_OF_1000[match["decimal"]]
    elif match["exponent"]:
        value *= Fraction(10) ** int(match["exponent"])
    return min(math.ceil(value * 1000), _MOST * 1000)


def whole(thousandths: int) -> int:
    """Round thousandths up to whole units, such as bytes."""
    return -(-thousandths // 1000)
