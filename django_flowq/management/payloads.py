"""Parses a task's arguments from the command line or a file, for `flowq enqueue` and `flowq dlq replay`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from django_flowq.exceptions import InvalidOption, InvalidPayload
from django_flowq.tasks.arguments import Arguments
from django_flowq.values import lossless_json

_KEYWORDS = {"true": True, "false": False, "null": None, "none": None}
_WHITESPACE = re.compile(r"\s*")


def parse_pairs(pairs: list[str], arguments: Arguments) -> dict[str, Any]:
    """Parse NAME=VALUE pairs.

    A value is read as JSON if the parameter accepts that, and otherwise as text.
    """
    payload = {}
    for position, pair in enumerate(pairs, 1):
        name, equals, text = pair.partition("=")
        if not equals or not (name := name.strip()):
            # Report the position, because the text may be a secret.
            raise InvalidOption(f"argument {position}", "expected NAME=VALUE. JSON goes after --payload.")
        if name in payload:
            raise InvalidOption(name, "it is given twice.")
        arguments.check_known(name)
        single_parameter = arguments.without_parameters(frozenset(arguments.parameters) - {name})
        candidates = _get_candidate_values(text, is_typed=arguments.annotations.get(name, Any) is not Any)
        payload[name] = next(
            (candidate for candidate in candidates if _is_valid_argument(single_parameter, name, candidate)),
            candidates[0],
        )
    return payload


def _get_candidate_values(text: str, is_typed: bool) -> list[Any]:
    if (word := text.strip().lower()) in _KEYWORDS:
        return [_KEYWORDS[word], text]
    try:
        value = json.loads(text, object_pairs_hook=lossless_json.build_unique_object)
    except ValueError, RecursionError:
        return [text]
    # Text first, so that a Decimal keeps every digit.
    return [text, value] if isinstance(value, float) and is_typed else [value, text]


def _is_valid_argument(arguments: Arguments, name: str, value: Any) -> bool:
    try:
        arguments.encode_json({name: value})
    except InvalidPayload:
        return False
    return True


def parse_json_payloads(option: str, text: str) -> Iterator[tuple[str, Any]]:
    """Yield (location, payload) for each payload in a JSON object, a JSON array or JSON Lines."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    line, counted_to, end = 1, 0, 0
    while (start := _WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted_to = line + text.count("\n", counted_to, start), start
        try:
            value, end = lossless_json.DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InvalidOption(
                option, f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InvalidOption(option, f"line {line}: {error}.") from None
        if isinstance(value, list):
            yield from ((f"line {line}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
