"""Validates the FLOWQ setting and applies its defaults. Every layer reads it through `get_settings`."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from django_flowq import options, validators
from django_flowq.exceptions import InvalidOption
from django_flowq.tasks.limits import DEFAULT_LIMIT_VALIDATORS


@dataclass(frozen=True)
class QueueSettings:
    capacity: int | None = None
    on_full: str = "error"
    block_timeout: float = 10.0


@dataclass(frozen=True)
class Settings:
    lease: float = 30.0
    poll_interval: float = 1.0
    cleanup_time: float = 3.0
    retention: float | None = 14 * 86_400.0
    task_defaults: Mapping[str, Any] = field(default_factory=dict)
    queues: Mapping[str, QueueSettings] = field(default_factory=dict)
    middleware: tuple[str, ...] = ()
    remote_tasks: tuple[str, ...] = ()
    max_payload_bytes: int = 4 * 1024 * 1024
    on_dead_letter: str | None = None
    run_cronjobs: bool = False
    tenant_for_user: str | None = None
    django_tenants: bool = False
    channel_layer: str | None = None
    encryption_keys: tuple[bytes, ...] = field(default=(), repr=False)


_QUEUE_VALIDATORS: Mapping[str, validators.Validator] = {
    "capacity": validators.allow_none(validators.validate_count),
    "on_full": validators.build_choice_validator("error", "block", "drop_oldest", "drop_newest"),
    "block_timeout": validators.validate_seconds,
}


def _validate_queues(option: str, value: Any) -> dict[str, QueueSettings]:
    if not isinstance(value, Mapping):
        raise InvalidOption(option, "expected a dict that maps queue names to settings.")
    return {
        validators.validate_name(option, name): QueueSettings(
            **validators.validate_options(queue_settings, _QUEUE_VALIDATORS, f"{option}.{name}.")
        )
        for name, queue_settings in value.items()
    }


def _validate_encryption_keys(option: str, value: Any) -> tuple[bytes, ...]:
    """The errors never quote `value`, which is secret."""
    if not isinstance(value, list | tuple):
        raise InvalidOption(option, f"expected a list of base64 32-byte keys, got {type(value).__name__}.")
    keys = []
    for index, text in enumerate(value):
        try:
            key = base64.b64decode(text.strip(), validate=True)
        except AttributeError, TypeError, ValueError:
            key = b""
        if len(key) != 32:
            raise InvalidOption(
                f"{option}[{index}]",
                "expected 32 bytes in base64. Generate a key with: openssl rand -base64 32",
            )
        keys.append(key)
    return tuple(keys)


_VALIDATORS: Mapping[str, validators.Validator] = {
    "LEASE": validators.validate_positive_seconds,
    "POLL_INTERVAL": validators.validate_positive_seconds,
    "CLEANUP_TIME": validators.validate_seconds,
    "RETENTION": validators.allow_none(validators.validate_seconds),
    "TASK_DEFAULTS": lambda option, value: validators.validate_options(
        value,
        {
            **options.DEFAULT_OPTION_VALIDATORS,
            **DEFAULT_LIMIT_VALIDATORS,
            "encrypted": validators.validate_boolean,
        },
        f"{option}.",
    ),
    "QUEUES": _validate_queues,
    "MIDDLEWARE": validators.validate_names,
    "REMOTE_TASKS": validators.validate_names,
    "MAX_PAYLOAD_BYTES": validators.validate_count,
    "ON_DEAD_LETTER": validators.allow_none(validators.validate_name),
    "RUN_CRONJOBS": validators.validate_boolean,
    "TENANT_FOR_USER": validators.allow_none(validators.validate_name),
    "DJANGO_TENANTS": validators.validate_boolean,
    "ENCRYPTION_KEYS": _validate_encryption_keys,
    "CHANNEL_LAYER": validators.allow_none(validators.validate_name),
}


@cache
def get_settings() -> Settings:
    try:
        validated = validators.validate_options(getattr(settings, "FLOWQ", {}), _VALIDATORS, "FLOWQ.")
    except InvalidOption as error:
        raise ImproperlyConfigured(str(error)) from None
    return Settings(**{key.lower(): value for key, value in validated.items()})


@receiver(setting_changed)
def _clear_cache(setting: str, **_: Any) -> None:
    if setting == "FLOWQ":
        get_settings.cache_clear()
