"""Run-time overrides of a named limit's numbers.

`override_limit` and `reset_limit` are public, and the admin and `flowq limits` call them. `quotas` and
`breakers` read the overrides from the database, so a change applies to the next claim of every worker.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

from asgiref.sync import sync_to_async

from django_flowq import validators
from django_flowq.db import database, querysets
from django_flowq.exceptions import InvalidOption, suggest_name
from django_flowq.limits import keys, timers
from django_flowq.models import LimitOverride
from django_flowq.tasks import key_digest, registry
from django_flowq.tasks.definition import TaskDefinition
from django_flowq.tasks.limits import TENANT, Concurrency, Limit
from django_flowq.tasks.task_limits import BoundLimit

NUMBER_FIELDS: Mapping[str, tuple[str, ...]] = {
    "concurrency": ("limit",),
    "rate_limit": ("limit", "per"),
    "breaker": ("failure_threshold", "reset_timeout", "half_open_max"),
}
"""The fields that an override can replace, by the task option that declares the limit."""
NUMBER_TYPES: Mapping[str, type] = {
    "limit": int,
    "per": float,
    "failure_threshold": int,
    "reset_timeout": float,
    "half_open_max": int,
}


class NamedLimit(NamedTuple):
    """A named limit, as the first of the tasks that share it declares it."""

    bound: BoundLimit
    definitions: list[TaskDefinition]


def get_named_limits() -> list[NamedLimit]:
    """Return the named limits of the registered tasks, ordered by name."""
    named: dict[tuple[str, str], NamedLimit] = {}
    for task in list(registry.tasks.values()):
        for bound in task.definition.limits.bound:
            if bound.limit.name:
                entry = named.setdefault((bound.name, bound.option), NamedLimit(bound, []))
                entry.definitions.append(task.definition)
    return [named[name] for name in sorted(named)]


def override_limit(
    name: str, /, *, key: Any = None, kind: str | None = None, **numbers: float | timedelta
) -> LimitOverride:
    """Replace `numbers` of the limit `name`, for `key` or for all keys, in place of any earlier override.

    `kind` is "concurrency", "rate_limit" or "breaker". It is required only if several kinds have the name.
    """
    named = find_named_limit(name, kind)
    bound, fields = named.bound, NUMBER_FIELDS[named.bound.option]
    if not numbers or not numbers.keys() <= set(fields):
        raise InvalidOption(
            next((field for field in numbers if field not in fields), fields[0]),
            f"the {bound.option} {name!r} takes one or more of: {', '.join(fields)}.",
        )
    if _is_ordered(bound.limit):
        raise InvalidOption(
            "limit", f"{name!r} runs jobs one at a time and in order. Declare it with ordered=False first."
        )
    try:
        validated = _apply_numbers(bound.limit, numbers)
    except InvalidOption as error:
        raise InvalidOption(error.option.rpartition(".")[2], error.problem) from None
    key_text, digest = _identify_key(named, key)
    with database.atomic():
        override, _ = database.get_queryset(LimitOverride).update_or_create(
            kind=bound.option,
            name=name,
            digest=digest,
            defaults={
                "key": key_text,
                "tenant": (key_text or "") if bound.limit.key is TENANT else "",
                "numbers": {field: getattr(validated, field) for field in numbers},
            },
        )
        _recheck_waiting_jobs(name)
    return override


def reset_limit(name: str, /, *, key: Any = None, kind: str | None = None) -> bool:
    """Remove the override of the limit `name` for `key`, or that for all keys. Return whether it existed."""
    rows = database.get_queryset(LimitOverride).filter(name=validators.validate_name("name", name))
    if kind is not None:
        rows = rows.filter(kind=validators.build_choice_validator(*NUMBER_FIELDS)("kind", kind))
    # By the key's text, so that it also works for a limit that the code no longer declares.
    return bool(delete_overrides(rows.filter(key=None if key is None else _format_key(key))))


async def aoverride_limit(
    name: str, /, *, key: Any = None, kind: str | None = None, **numbers: float | timedelta
) -> LimitOverride:
    """See `override_limit`."""
    return await sync_to_async(override_limit)(name, key=key, kind=kind, **numbers)


async def areset_limit(name: str, /, *, key: Any = None, kind: str | None = None) -> bool:
    """See `reset_limit`."""
    return await sync_to_async(reset_limit)(name, key=key, kind=kind)


def delete_overrides(rows: Any) -> int:
    """Delete the queryset `rows` of overrides, and return their count."""
    with database.atomic():
        names = set(rows.values_list("name", flat=True))
        deleted_count: int = rows.delete()[0]
        for name in names:
            _recheck_waiting_jobs(name)
    return deleted_count


def find_named_limit(name: str, kind: str | None) -> NamedLimit:
    """Return the limit `name`. Raises InvalidOption unless exactly one limit of `kind` has that name."""
    validators.validate_name("name", name)
    if kind is not None:
        validators.build_choice_validator(*NUMBER_FIELDS)("kind", kind)
    candidates = [named for named in get_named_limits() if kind in (None, named.bound.option)]
    matches = [named for named in candidates if named.bound.name == name]
    if not matches:
        advice = suggest_name(name, {named.bound.name for named in candidates})
        raise InvalidOption("name", f"no task has a {kind or 'limit'} named {name!r}. {advice}")
    if len(matches) > 1:
        kinds = " and a ".join(named.bound.option for named in matches)
        raise InvalidOption("kind", f"{name!r} names a {kinds}. Choose one.")
    return matches[0]


def get_numbers(bound: BoundLimit) -> dict[str, float]:
    """Return the numbers that the code declares for `bound`."""
    return {field: getattr(bound.limit, field) for field in NUMBER_FIELDS[bound.option]}


def format_numbers(numbers: Mapping[str, float]) -> str:
    return " ".join(f"{field}={value:.10g}" for field, value in numbers.items())


def load_effective_limits(bound: BoundLimit, digests: Collection[str]) -> dict[str, Limit]:
    """Return the limit for each of `digests`. A key's own numbers take precedence over those for all keys."""
    if not bound.limit.name or _is_ordered(bound.limit):
        return dict.fromkeys(digests, bound.limit)
    rows = database.get_queryset(LimitOverride).filter(
        querysets.InArray("digest", ["", *digests]), name=bound.name, kind=bound.option
    )
    numbers = dict(rows.values_list("digest", "numbers"))
    common = _apply_numbers(bound.limit, numbers[""]) if "" in numbers else bound.limit
    return {
        digest: _apply_numbers(common, numbers[digest]) if digest in numbers else common for digest in digests
    }


def _apply_numbers(limit: Limit, numbers: Mapping[str, Any]) -> Limit:
    if isinstance(limit, Concurrency):
        # A limit that is lowered to 1 does not become ordered.
        return replace(limit, ordered=False, **numbers)
    return replace(limit, **numbers)


def _is_ordered(limit: Limit) -> bool:
    return isinstance(limit, Concurrency) and limit.is_ordered


def _identify_key(named: NamedLimit, key: Any) -> tuple[str | None, str]:
    """Return the values of the columns `key` and `digest`."""
    if key is None:
        return None, ""
    if not named.bound.is_keyed:
        raise InvalidOption("key", f"the {named.bound.option} {named.bound.name!r} has no key.")
    return _format_key(key), keys.digest_given_key(named.definitions[0], named.bound, key)


def _format_key(key: Any) -> str:
    try:
        canonical = key_digest.canonicalize_key(key)
    except TypeError as error:
        raise InvalidOption("key", f"{error}.") from None
    return validators.validate_name("key", canonical if isinstance(canonical, str) else repr(canonical))


def _recheck_waiting_jobs(name: str) -> None:
    timers.release_throttled_keys(
        {
            definition.name
            for named in get_named_limits()
            if (named.bound.name, named.bound.option) == (name, "rate_limit")
            for definition in named.definitions
        }
    )
    timers.wake_limited_partitions()
