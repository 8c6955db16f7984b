"""Decodes external JSON for the API, admin and commands, rejecting what would be silently changed."""

import json
import math
from decimal import Context, Decimal
from typing import Any


def build_unique_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r:.80} is given twice")
        result[key] = value
    return result


def _parse_exact_float(text: str) -> float:
    """Reject a number that a float would round, since it may be an amount for a Decimal parameter."""
    number = float(text)
    # Between these bounds a float keeps any 15 digits.
    if len(text) <= 15 and 1e-307 < abs(number) <= 1e308:
        return number
    if math.isinf(number):
        raise ValueError("a number is out of range for a float. Put a Decimal in quotes")
    exact = Context(prec=len(text), traps=[]).create_decimal(text)
    if exact not in (Decimal(repr(number)), Decimal(f"{number:.17g}")):
        raise ValueError("a number has more digits than a float keeps. Round it, or put a Decimal in quotes")
    return number


DECODER = json.JSONDecoder(object_pairs_hook=build_unique_object, parse_float=_parse_exact_float)
"""Raises ValueError for a duplicate key, and for a number that a float would round."""
