"""Redacts the values of `sensitive` arguments from payloads, results and error text.

`jobs.redaction` builds the Redactor for a stored row; the admin, the API and logging apply it.
"""

import json
import re
from base64 import b64decode
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote, quote_plus

from django_flowq import json_codec
from django_flowq.exceptions import InvalidPayload
from django_flowq.tasks import registry

HIDDEN = "********"
# Replacing shorter strings would make the text unreadable and protect nothing.
_MIN_SECRET_LENGTH = 3
# The marker that `jobs.failures` puts in the middle of a truncated text, possibly inside a secret.
_TRUNCATION_MARKER = re.compile(r" \[[\d,]+ characters cut\] ")
_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)(?:T([\d:.]+)|$)")
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")
# Searching a text for one secret takes about as long as slicing it once for this many characters.
_CHARACTERS_PER_SLICE = 100

type MarkedTasks = frozenset[tuple[str, tuple[str, ...]]]


def get_marked_tasks() -> MarkedTasks:
    """Return (task name, sensitive parameter names) for each registered task that has any."""
    return frozenset(
        (name, names) for name, task in registry.tasks.copy().items() if (names := task.definition.sensitive)
    )


def get_sensitive_names(task_name: str, stored_names: Iterable[str] | None) -> frozenset[str]:
    """Return the parameters that were marked sensitive when a call was stored, or are marked now."""
    task = registry.tasks.get(task_name)
    return frozenset([*(stored_names or ()), *(task.definition.sensitive if task else ())])


class _Secrets:
    """Secret JSON values, indexed on first use."""

    def __init__(self, values: list[Any]) -> None:
        self._values = values

    @cached_property
    def encodings(self) -> set[str]:
        return {json_codec.encode(value) for value in self._values if any(_iter_leaves(value))}

    @cached_property
    def representations(self) -> set[str]:
        leaves = set(_iter_leaves(self._values))
        return {
            form for leaf in leaves for form in _iter_representations(leaf) if len(form) >= _MIN_SECRET_LENGTH
        }

    @cached_property
    def _lengths(self) -> set[int]:
        return set(map(len, self.representations))

    def find_representations(self, text: str) -> set[str]:
        """Use the cheaper of two searches, because a fan-out may have 100,000 secrets and results."""
        if len(self._lengths) * len(text) < len(self.representations) * (
            1 + len(text) / _CHARACTERS_PER_SLICE
        ):
            starts = range(len(text))
            return self.representations.intersection(
                text[i : i + size] for size in self._lengths for i in starts
            )
        return {form for form in self.representations if form in text}


class Redactor:
    """Replaces the JSON `values`, and the secrets of `inherited`, with HIDDEN. Falsy if there are none.

    Apply it before a value is encoded or truncated, which would change a secret's representation.
    """

    def __init__(self, values: Iterable[Any] = (), inherited: Iterable[Redactor] = ()) -> None:
        self._secrets: list[_Secrets] = [secrets for other in inherited for secrets in other._secrets]
        if own_values := list(values):
            self._secrets.append(_Secrets(own_values))

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def redact_payload(self, payload: Mapping[str, Any], sensitive: Collection[str]) -> dict[str, Any]:
        return {
            name: HIDDEN if name in sensitive else self.redact_value(value) for name, value in payload.items()
        }

    def redact_mapping(self, mapping: Mapping[str, Any]) -> dict[str, Any]:
        """For a field that must remain a JSON object."""
        return {self.redact_text(key): self.redact_value(value) for key, value in mapping.items()}

    def redact_value(self, value: Any) -> Any:
        """Replace a value that equals a secret, however short. In other values, replace each occurrence."""
        if not self or value is None or isinstance(value, bool):
            return value
        encoded = json_codec.encode(value)
        if any(encoded in secrets.encodings for secrets in self._secrets):
            return HIDDEN
        if isinstance(value, dict):
            return self.redact_mapping(value)
        if isinstance(value, list):
            return [self.redact_value(item) for item in value]
        text = self.redact_text(str(value))
        return value if text == str(value) else text

    def redact_text(self, text: str) -> str:
        if self and (marker := _TRUNCATION_MARKER.search(text)):
            representations = [
                representation for secrets in self._secrets for representation in secrets.representations
            ]
            head, tail = text[: marker.start()], text[marker.end() :]
            if size := _get_overlap_length(head, representations):
                head = head[:-size] + HIDDEN
            if size := _get_overlap_length(
                tail[::-1], [representation[::-1] for representation in representations]
            ):
                tail = HIDDEN + tail[size:]
            text = head + marker[0] + tail
        found = {
            representation
            for secrets in self._secrets
            for representation in secrets.find_representations(text)
        }
        for representation in sorted(found, key=len, reverse=True):
            text = text.replace(representation, HIDDEN)
        return text


def find_edited_arguments(edited: Mapping[str, Any], visible: Mapping[str, Any]) -> list[str]:
    """Return the names of the arguments that differ between `edited` and the redacted payload `visible`.

    A comparison with the stored payload would reveal whether a guessed secret was correct.
    """
    # As JSON text, because in Python 1 equals both 1.0 and True.
    before, after = (
        {name: json_codec.encode(value) for name, value in payload.items()} for payload in (visible, edited)
    )
    return [name for name in before | after if before.get(name) != after.get(name)]


def restore_hidden(
    edited: Mapping[str, Any], stored: Mapping[str, Any], visible: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `edited` with the `stored` value of each argument that equals its redacted form in `visible`."""
    edited_names = set(find_edited_arguments(edited, visible))
    for name in edited_names & edited.keys():
        was_redacted = visible.get(name) != stored.get(name)
        if edited[name] == HIDDEN or (was_redacted and HIDDEN in json_codec.encode(edited[name])):
            raise InvalidPayload(f"There is no hidden value for {name!r:.80}. Type its whole value.")
    return {name: value if name in edited_names else stored[name] for name, value in edited.items()}


def redact_arguments(text: str, payload: Mapping[str, Any], sensitive: Collection[str]) -> str:
    """Return `text` with the values of the `sensitive` arguments of `payload` redacted."""
    return Redactor(payload.get(name) for name in sensitive).redact_text(text)


def _iter_leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_leaves(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _iter_representations(stored: str) -> Iterator[str]:
    """Yield the text forms of each type that `stored` could decode to, since the payload does not name it."""
    yield from _iter_text_forms(stored)
    with suppress(ValueError):
        data = b64decode(stored, validate=True)
        if len(data) >= _MIN_SECRET_LENGTH:
            yield from (*_get_repr_forms(data), data.hex())
            yield from _iter_text_forms(data.decode())
    if _UUID.fullmatch(stored):
        yield stored.replace("-", "")
    elif date := _DATE.match(stored):
        yield ", ".join(str(int(part)) for part in date.groups()[:3])
        yield from (date[0], date[0].replace("T", " "))


def _iter_text_forms(text: str) -> Iterator[str]:
    yield text
    if len(text) < _MIN_SECRET_LENGTH or (text.isascii() and text.isalnum()):
        return
    data = text.encode(errors="replace")
    yield from (
        *_get_repr_forms(text),
        *_get_repr_forms(data),
        json.dumps(text)[1:-1],
        quote(data),
        quote_plus(data),
    )
    # The traceback of an exception group indents each line.
    yield from (line.strip() for line in text.splitlines())


def _get_repr_forms(value: str | bytes) -> tuple[str, str]:
    """Return `value` as in a repr, with and without escaped apostrophes, which depend on other quotes."""
    body = repr(value).removeprefix("b")[1:-1]
    return body, body.replace("'", "\\'")


def _get_overlap_length(text: str, secrets: Collection[str]) -> int:
    """Return the length of the longest prefix of a secret that `text` ends with."""
    max_length = 0
    for secret in secrets:
        start = max(0, len(text) - len(secret))
        while (start := text.find(secret[:_MIN_SECRET_LENGTH], start)) >= 0:
            if secret.startswith(text[start:]):
                max_length = max(max_length, len(text) - start)
                break
            start += 1
    return max_length
