"""Keyed digests of an encrypted task's limit keys, for `limits.keys`, dead letters and the system checks.

An unkeyed digest would confirm a guessed argument. The secret is stored encrypted in the database, and is not
one of the encryption keys, so a rotation changes no digest.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from django_flowq import conf, encryption
from django_flowq.db import database
from django_flowq.models import DigestSecret
from django_flowq.tasks.definition import TaskDefinition

_ROW_ID = 1

# The committed secret, by the encryption keys that it was read with.
_secrets: dict[tuple[bytes, ...], bytes] = {}
# After this process's insert, the row that it reads may be its own uncommitted one.
_has_inserted = False


def protect_key(key: Any) -> str | None:
    """Return the keyed digest of a canonical key. None, which is also the key of a keyless limit, stays."""
    if key is None:
        return None
    return hashlib.blake2b(repr(key).encode(errors="replace"), key=_get_secret(), digest_size=16).hexdigest()


def _get_secret() -> bytes:
    global _has_inserted
    keys = conf.get_settings().encryption_keys
    if secret := _secrets.get(keys):
        return secret
    encryption.get_keyring()  # Raises if there is no key.
    rows = database.get_queryset(DigestSecret)
    if (row := rows.filter(id=_ROW_ID).first()) is None:
        # Derived and not random, so that concurrent producers agree even if they cannot see each other's row.
        row = DigestSecret(id=_ROW_ID, value=hashlib.blake2b(b"digest secret", key=keys[-1]).hexdigest())
        rows.bulk_create([row], ignore_conflicts=True)
        row, _has_inserted = rows.filter(id=_ROW_ID).first() or row, True
    secret = bytes.fromhex(row.value)
    if _has_inserted:
        database.after_commit(lambda: _secrets.setdefault(keys, secret))
    else:
        _secrets[keys] = secret
    return secret


def find_mixed_limits(definitions: Iterable[TaskDefinition]) -> Iterator[str]:
    """Yield an error for each keyed limit that an encrypted and a plain task share. Their digests differ."""
    first_by_limit: dict[tuple[str, str], TaskDefinition] = {}
    for definition in definitions:
        keyed_limits = [
            (bound.option, bound.limit.name) for bound in definition.limits.bound if bound.read_key
        ]
        if definition.unique:
            keyed_limits.append(("unique", definition.unique.name))
        for option, name in keyed_limits:
            if name:
                first = first_by_limit.setdefault((option, name), definition)
                if first.is_encrypted != definition.is_encrypted:
                    yield (
                        f"{first.name} and {definition.name} share the keyed {option} {name!r}, and only one "
                        "is encrypted, so their keys would never match. Encrypt both."
                    )
