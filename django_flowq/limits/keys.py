"""Builds and parses limit keys (the `gate` column) and unique keys, for enqueue and the claim.

A limit key consists of:

- the digests for the first concurrency limit (the slot) and for the first rate limit (the bucket);
- for a batch item, the digest of its tenant and, after a failure, the maximum size of its next batch;
- an extra digest for each further limit and each breaker with a key. It is written as an underscore and
  decimal digits, because 0.1.2 parses all that follows a batch item's tenant with `int()`.

The limits' numbers are not stored, so a deploy changes them for jobs that are already waiting.
"""

import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from django_flowq import json_codec
from django_flowq.db.queries.limits import DEBOUNCE_PREFIX, EXTRA_SEPARATOR, UNIQUE_PREFIX
from django_flowq.db.records import ClaimedJob
from django_flowq.exceptions import InvalidPayload
from django_flowq.limits import digest_key
from django_flowq.tasks import key_digest, registry
from django_flowq.tasks.definition import TaskDefinition
from django_flowq.tasks.key_digest import DIGEST_LENGTH
from django_flowq.tasks.limits import TENANT
from django_flowq.tasks.task_limits import BoundLimit
from django_flowq.values import conversions

logger = logging.getLogger("django_flowq")

NO_KEY = "0" * DIGEST_LENGTH
# The first digit of an extra digest, by the option of its limit.
_DIGIT_BY_OPTION = {"concurrency": "1", "rate_limit": "2", "breaker": "3"}
_OPTION_BY_DIGIT = {digit: option for option, digit in _DIGIT_BY_OPTION.items()}


class JobKeys(NamedTuple):
    gate: str | None
    unique_key: str | None
    # The unique key as 0.1.2 computed it, without types.
    untyped_key: str | None


def build_job_keys(
    definition: TaskDefinition, payload: str, types: str | None, tenant: str, strict: bool
) -> JobKeys:
    """Compute a job's keys. Unless `strict`, all jobs of a limit whose key function fails share one key."""
    try:
        canonical, typed = _read_keys(definition, payload, types)
    except InvalidPayload:
        if strict:
            raise
        logger.exception("A job of %s has no key for its limits.", definition.name)
        canonical, typed = {}, {}
    unique_key = _build_unique_key(definition, tenant, typed)
    untyped_key = (
        unique_key if typed.items() <= canonical.items() else _build_unique_key(definition, tenant, canonical)
    )
    limits = definition.limits
    if not limits.is_limited:
        return JobKeys(None, unique_key, untyped_key)

    def compute_digest(bound: BoundLimit) -> str:
        if not bound.is_keyed:
            return bound.keyless_digest
        return key_digest.compute_digest(
            bound.name, tenant if bound.limit.key is TENANT else canonical.get(bound)
        )

    slot = bucket = NO_KEY
    if limits.slot and limits.declared["concurrency"]:
        slot = compute_digest(limits.slot)
    elif untyped_key and definition.debounce:
        slot = untyped_key[1:]
    if limits.bucket and limits.bucket.is_keyed:
        bucket = compute_digest(limits.bucket)
    limit_key = slot + bucket
    if definition.batch:
        limit_key += key_digest.compute_digest(tenant) + ("0" if limits.extras else "")
    for bound in limits.extras:
        limit_key += f"{EXTRA_SEPARATOR}{_DIGIT_BY_OPTION[bound.option]}{int(compute_digest(bound), 16)}"
    return JobKeys(limit_key, unique_key, untyped_key)


def digest_given_key(definition: TaskDefinition, bound: BoundLimit, key: Any) -> str:
    """Return the digest that the limit keys of `definition` have for the value `key` of `bound`."""
    canonical = key_digest.canonicalize_key(key)
    is_protected = bound.read_key and definition.is_encrypted
    return key_digest.compute_digest(
        bound.name, digest_key.protect_key(canonical) if is_protected else canonical
    )


def _build_unique_key(definition: TaskDefinition, tenant: str, keys: dict[Any, Any]) -> str | None:
    if definition.unique and "unique" in keys:
        return UNIQUE_PREFIX + key_digest.compute_digest(
            definition.unique.name or definition.name, tenant, keys["unique"]
        )
    return (
        DEBOUNCE_PREFIX + key_digest.compute_digest(definition.name, tenant, keys["debounce"])
        if "debounce" in keys
        else None
    )


def _read_keys(
    definition: TaskDefinition, payload: str, types: str | None
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Return the canonical keys, by BoundLimit or option name, and the typed keys by option name."""
    readers: dict[Any, key_digest.KeyReader] = {
        bound: bound.read_key for bound in definition.limits.bound if bound.read_key
    }
    readers |= definition.key_readers
    if not readers:
        return {}, {}
    arguments = definition.arguments.decode(payload, types, conversions.make_lazy_instance)
    canonical, typed = {}, {}
    for option, read in readers.items():
        try:
            canonical[option] = key_digest.canonicalize_key(key := read(arguments))
            if option in ("unique", "debounce"):
                typed[option] = key_digest.add_types(key)
        except Exception as error:
            problem = type(error).__name__ if definition.sensitive else repr(error)
            name = option.option if isinstance(option, BoundLimit) else option
            raise InvalidPayload(f"{definition.name}: the key of its {name} failed: {problem}.") from error
    if definition.is_encrypted:
        for keys in (canonical, typed):
            keys |= {option: digest_key.protect_key(key) for option, key in keys.items()}
    return canonical, typed


def get_slot(limit_key: str) -> str | None:
    return None if limit_key.startswith(NO_KEY) else limit_key[:DIGEST_LENGTH]


def get_digest(bound: BoundLimit, limit_key: str) -> str | None:
    """Return the digest of the key of `bound` in `limit_key`, or None if `bound` does not apply to it.

    A limit key from before a deploy may lack the digest, and then shares that of a limit without a key.
    """
    if bound.extra_index is not None:
        for option, digest in parse_extra_digests(limit_key)[bound.extra_index :][:1]:
            if option == bound.option and bound.is_keyed:
                return digest
    elif bound.option == "concurrency":
        return get_slot(limit_key)
    elif bound.is_keyed and (bucket := limit_key[DIGEST_LENGTH : 2 * DIGEST_LENGTH]) != NO_KEY:
        return bucket
    return bound.keyless_digest


@lru_cache(maxsize=4096)
def parse_extra_digests(limit_key: str) -> tuple[tuple[str, str], ...]:
    """Return the option and the digest of each extra part of `limit_key`."""
    return tuple(
        (_OPTION_BY_DIGIT[part[0]], f"{int(part[1:]):0{DIGEST_LENGTH}x}")
        for part in limit_key.split(EXTRA_SEPARATOR)[1:]
    )


def is_batched(limit_key: str | None) -> bool:
    return limit_key is not None and limit_key[2 * DIGEST_LENGTH :][:1] not in ("", EXTRA_SEPARATOR)


def get_reduced_batch_size(limit_key: str) -> int:
    """Return the maximum batch size that a failure stored in `limit_key`, or 0."""
    return int(limit_key.partition(EXTRA_SEPARATOR)[0][3 * DIGEST_LENGTH :] or 0)


def get_batch_size(definition: TaskDefinition, limit_key: str) -> int:
    if not (definition.batch and is_batched(limit_key)):
        return 1
    return min(definition.batch.size, get_reduced_batch_size(limit_key) or definition.batch.size)


def replace_batch_size(limit_key: str, size: int) -> str:
    _, separator, extras = limit_key.partition(EXTRA_SEPARATOR)
    return f"{limit_key[: 3 * DIGEST_LENGTH]}{size}{separator}{extras}"


def find_definition(task_name: str, traits: str | Mapping[str, Any] | None) -> TaskDefinition | None:
    task = registry.tasks.get(task_name) or registry.find_task(
        task_name, json_codec.decode(traits) if isinstance(traits, str) else traits
    )
    return task.definition if task else None


def get_job_definition(job: ClaimedJob) -> TaskDefinition | None:
    """Return the definition of `job`. Remote and recovered jobs do not carry theirs."""
    return job.definition or find_definition(job.task_name, job.traits)
