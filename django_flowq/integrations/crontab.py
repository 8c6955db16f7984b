"""django-crontab support: runs CRONJOBS as schedules, or a burst worker as one of the CRONJOBS.

`apps.py` registers the entries. A system check reports the settings that schedules cannot honor.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Unpack

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command, get_commands
from django.core.signals import setting_changed
from django.utils.module_loading import import_string

from django_flowq import conf
from django_flowq.schedules import declared
from django_flowq.tasks import registry
from django_flowq.tasks.factory import define_task
from django_flowq.worker.options import WorkerOptions
lazy from django_flowq.management.commands import runworker

RUN_DUE = f"{__name__}.run_due"
_CALL_COMMAND = "django.core.management.call_command"
_MAX_LABEL_LENGTH = 120

_registered: list[str] = []

_SHELL_SETTINGS = (
    "CRONTAB_COMMAND_PREFIX",
    "CRONTAB_COMMAND_SUFFIX",
    "CRONTAB_DJANGO_SETTINGS_MODULE",
    "CRONTAB_PYTHON_EXECUTABLE",
)
_NO_SHELL_HINT = (
    "Jobs run inside the worker, with its environment, settings and output. No shell is involved."
)


def run_due(**options: Unpack[WorkerOptions]) -> None:
    """Fire the schedules that are due, run jobs until none is, and return. For a host with no daemon.

    List it in CRONJOBS, every minute. The entry's keyword arguments are the worker's options.
    """
    declared.sync_schedules(override_if_only_worker=False)
    call_command(runworker.Command(), **{**options, "burst": True}, verbosity=0)


@dataclass(frozen=True)
class Entry:
    """One item of CRONJOBS."""

    time: str
    path: str
    args: list[Any]
    kwargs: dict[str, Any]
    suffix: str

    @classmethod
    def parse(cls, item: Any) -> Entry:
        """Parse (time, path, suffix) or (time, path, args, kwargs, suffix).

        Raise ValueError if it is malformed.
        """
        if (
            not isinstance(item, list | tuple)
            or len(item) < 2
            or not all(isinstance(part, str) for part in item[:2])
        ):
            raise ValueError("it must begin with a time and a function's dotted path")
        rest: list[Any] = [[], {}, ""]
        rest[: len(item) - 2] = item[2:]
        args, kwargs, suffix = rest[:3]
        if isinstance(args, str):
            args, suffix = [], args
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping):
            raise ValueError("its arguments must be a list and then a dict")
        if not all(part.isidentifier() for part in item[1].split(".")) or "." not in item[1]:
            raise ValueError(f"{item[1]!r} is not a function's dotted path")
        try:
            json.dumps([args, kwargs], sort_keys=True)
        except TypeError as error:
            raise ValueError(f"its arguments must be JSON values ({error})") from None
        return cls(" ".join(item[0].split()), item[1], list(args), dict(kwargs), suffix or "")

    @property
    def is_at_reboot(self) -> bool:
        return self.time.lower() == "@reboot"

    @property
    def command(self) -> str | None:
        """The name of the management command that the entry calls, or None."""
        return str(self.args[0]) if self.path == _CALL_COMMAND and self.args else None

    @property
    def name(self) -> str:
        """The schedule's name.

        It omits the time, so a pause survives rescheduling, and hashes the arguments.
        """
        label = f"cron:{(self.command or self.path)[-_MAX_LABEL_LENGTH:]}"
        args = self.args[1:] if self.command else self.args
        if not args and not self.kwargs:
            return label
        digest = hashlib.sha256(json.dumps([args, self.kwargs], sort_keys=True).encode())
        return f"{label}:{digest.hexdigest()[:8]}"

    def run(self) -> None:
        # Emulate cron's process for each run: copy the arguments, and treat exit status 0 as success.
        try:
            import_string(self.path)(*deepcopy(self.args), **deepcopy(self.kwargs))
        except SystemExit as exit_request:
            if exit_request.code not in (0, None):
                raise


def get_cronjobs() -> list[Any]:
    return list(getattr(settings, "CRONJOBS", None) or ())


def is_enabled() -> bool:
    # A system check reports an invalid FLOWQ, which must not prevent Django from starting.
    with suppress(ImproperlyConfigured):
        return conf.get_settings().run_cronjobs
    return False


def get_schedule_entries() -> list[Entry]:
    """Return the entries that run as schedules. The system check reports the others."""
    entries = []
    for item in get_cronjobs() if is_enabled() else ():
        with suppress(ValueError):
            entries.append(Entry.parse(item))
    return [entry for entry in entries if entry.path != RUN_DUE and not entry.is_at_reboot]


def register() -> None:
    """Make each entry a task that declares its schedule. The app calls this once it is ready."""
    setting_changed.connect(_on_setting_changed)
    while _registered:
        registry.tasks.pop(_registered.pop(), None)
    entries = get_schedule_entries()
    name_counts = Counter(entry.name for entry in entries)
    for entry in entries:
        name = entry.name if name_counts[entry.name] == 1 else f"{entry.name} at {entry.time[:100]}"
        if name in _registered:
            name = f"{name} #{len(_registered) + 1}"
        # As under cron: one attempt and no timeout.
        options = {"name": name, "max_attempts": 1, "timeout": None, "cron": entry.time}
        options["skip_if_running"] = bool(getattr(settings, "CRONTAB_LOCK_JOBS", False))
        registry.register_task(define_task(entry.run, options))
        _registered.append(name)


def _on_setting_changed(setting: str, **_: Any) -> None:
    if setting in ("CRONJOBS", "CRONTAB_LOCK_JOBS", "FLOWQ"):
        # Receiver order is undefined, so the cached settings may still be the old ones.
        conf.get_settings.cache_clear()
        register()


@checks.register("flowq")
def check_cronjobs(**_: Any) -> list[checks.CheckMessage]:
    if not is_enabled():
        return []
    problems = [
        problem
        for index, item in enumerate(get_cronjobs())
        for problem in _check_entry(item, f"CRONJOBS[{index}]")
    ]
    return [*problems, *_check_shell_settings()] if get_schedule_entries() else problems


def _check_entry(item: Any, location: str) -> Iterator[checks.CheckMessage]:
    try:
        entry = Entry.parse(item)
        _validate_target(entry)
    except (ValueError, ImportError) as error:
        yield checks.Error(f"{location} cannot run as a schedule: {error}.", id="flowq.E021")
        return
    if entry.is_at_reboot:
        yield checks.Warning(
            f"{location} ({entry.path}) will not run as a schedule, because @reboot is not a time.",
            hint="Call it from the worker_started signal, or from whatever starts the host's services.",
            id="flowq.W021",
        )
    elif entry.suffix and entry.path != RUN_DUE:
        yield checks.Warning(
            f"{location} ({entry.path}) runs without its shell suffix {entry.suffix!r}.",
            hint=_NO_SHELL_HINT,
            id="flowq.W022",
        )


def _validate_target(entry: Entry) -> None:
    if not callable(import_string(entry.path)):
        raise ValueError(f"{entry.path} is not a function")
    if entry.command and entry.command not in get_commands():
        raise ValueError(f"there is no management command {entry.command!r}")


def _check_shell_settings() -> Iterator[checks.CheckMessage]:
    for name in _SHELL_SETTINGS:
        if getattr(settings, name, None):
            yield checks.Warning(f"{name} does not apply to schedules.", hint=_NO_SHELL_HINT, id="flowq.W022")
    if apps.is_installed("django_crontab"):
        yield checks.Warning(
            "CRONJOBS run as schedules, and django_crontab is installed too. "
            "Wherever `manage.py crontab add` has been run, each job runs twice.",
            hint="Run `manage.py crontab remove` on each host, then take django_crontab out of "
            "INSTALLED_APPS. On a host with no daemon, turn FLOWQ['RUN_CRONJOBS'] off instead.",
            id="flowq.W023",
        )
