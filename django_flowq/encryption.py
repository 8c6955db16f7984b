"""Encrypts and decrypts column values with FLOWQ["ENCRYPTION_KEYS"], for the model fields and raw queries.

An encrypted value is stored as an envelope: a space, then the JSON string "flowq:1:<key id>:<data>", where
the data is the base64 of a random nonce and the AES-256-GCM ciphertext. It is valid in JSON and text columns.
No plain value is stored with that prefix: the JSON encoders write no leading space, and error text passes
through `escape_text`.
"""

import hashlib
import os
from binascii import a2b_base64, b2a_base64
from contextvars import ContextVar
from functools import lru_cache
from typing import overload

from django.core.exceptions import ImproperlyConfigured
lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from django_flowq import conf
from django_flowq.exceptions import DecryptionError

PREFIX = ' "flowq:1:'
TRAIT_JSON = '"encrypted":true'
"""The text that the `traits` column of an encrypted job contains."""

is_inherited: ContextVar[bool] = ContextVar("is_inherited", default=False)
"""True while an encrypted durable function starts a child workflow, which is then encrypted too."""

_KEY_ID_LENGTH = 8
_HEADER_LENGTH = len(PREFIX) + _KEY_ID_LENGTH + 1
_NONCE_BYTES = 12


class Keyring:
    """The cipher of each configured key, by the header of its envelopes. The first key encrypts."""

    def __init__(self, keys: tuple[bytes, ...]) -> None:
        try:
            self.ciphers = {f"{PREFIX}{_compute_key_id(key)}:": AESGCM(key) for key in keys}
        except ImportError:
            raise ImproperlyConfigured(
                'Encryption needs the package cryptography. Run: pip install "django-flowq[encryption]"'
            ) from None
        self.header, self.cipher = next(iter(self.ciphers.items()))


_load_keyring = lru_cache(maxsize=1)(Keyring)


def _compute_key_id(key: bytes) -> str:
    return hashlib.blake2b(b"key id", key=key, digest_size=_KEY_ID_LENGTH // 2).hexdigest()


def get_keyring() -> Keyring:
    """Raises ImproperlyConfigured if there is no key, or if `cryptography` is not installed."""
    if not (keys := conf.get_settings().encryption_keys):
        raise ImproperlyConfigured(
            "Encryption needs FLOWQ['ENCRYPTION_KEYS']: a list of base64 32-byte keys. "
            "Generate one with: openssl rand -base64 32"
        )
    return _load_keyring(keys)


@overload
def encrypt(text: str) -> str: ...
@overload
def encrypt(text: None) -> None: ...
def encrypt(text: str | None) -> str | None:
    """Return the envelope of `text`. None and "" are returned unchanged."""
    if not text:
        return text
    keyring, nonce = get_keyring(), os.urandom(_NONCE_BYTES)
    data = nonce + keyring.cipher.encrypt(nonce, text.encode(), None)
    return f'{keyring.header}{b2a_base64(data, newline=False).decode()}"'


def encrypt_message(text: str) -> str:
    """Like `encrypt` for error text, but a process without keys returns it unchanged.

    Such a process must still recover and cancel jobs, and has decrypted nothing that `text` could quote.
    """
    return encrypt(text) if conf.get_settings().encryption_keys else text


@overload
def decrypt(stored: str) -> str: ...
@overload
def decrypt(stored: None) -> None: ...
def decrypt(stored: str | None) -> str | None:
    """Return the plain text of an envelope, or any other value unchanged. Raises DecryptionError."""
    if stored is None or not stored.startswith(PREFIX):
        return stored
    header = stored[:_HEADER_LENGTH]
    if not conf.get_settings().encryption_keys or not (cipher := get_keyring().ciphers.get(header)):
        raise _build_error(header, "which is not in this process's FLOWQ['ENCRYPTION_KEYS']")
    try:
        data = a2b_base64(stored[_HEADER_LENGTH:-1])
        return cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None).decode()
    except InvalidTag, ValueError:
        raise _build_error(header, "and failed authentication because it was modified") from None


def _build_error(header: str, problem: str) -> DecryptionError:
    return DecryptionError(f"A value is encrypted with the key {header[len(PREFIX) : -1]}, {problem}.")


def escape_text(text: str) -> str:
    """Return `text` without its leading space if it would otherwise be read as an envelope."""
    return text[1:] if text.startswith(PREFIX) else text


def has_trait(traits: str | None) -> bool:
    """Whether `traits`, the JSON text of that column, marks a job as encrypted. It is not decoded."""
    return traits is not None and TRAIT_JSON in traits
