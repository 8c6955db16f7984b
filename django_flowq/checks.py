"""Django system checks of the settings, database, command name and declared schedules.

`apps.py` imports this module to register them.
"""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import get_commands
from django.db import router
from django.utils.module_loading import import_string

from django_flowq import conf, encryption
from django_flowq.db import backends, database
from django_flowq.exceptions import InvalidOption
from django_flowq.jobs import dead_letters, middleware
from django_flowq.limits import digest_key
from django_flowq.schedules import declared
from django_flowq.tasks import registry
from django_flowq.worker.options import Options
from django_flowq.worker.supervisor import preflight


@checks.register("flowq")
def check_settings(**_: Any) -> list[checks.CheckMessage]:
    try:
        hook = conf.get_settings().on_dead_letter
        middleware.get_hooks()
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="flowq.E001")]
    if hook and dead_letters.find_hook_task(hook) is None:
        return [checks.Error(f"FLOWQ.ON_DEAD_LETTER: there is no task named {hook!r}.", id="flowq.E001")]
    return []


@checks.register("flowq")
def check_database(**_: Any) -> list[checks.CheckMessage]:
    return list(_find_database_errors())


@checks.register("flowq")
def check_encryption(**_: Any) -> list[checks.CheckMessage]:
    try:
        flowq_settings = conf.get_settings()
    except ImproperlyConfigured:  # `check_settings` reports this.
        return []
    definitions = [task.definition for task in registry.tasks.values()]
    subject = next((definition.name for definition in definitions if definition.encrypted), None)
    if subject or flowq_settings.task_defaults.get("encrypted") or flowq_settings.encryption_keys:
        try:
            encryption.get_keyring()
        except ImproperlyConfigured as error:
            return [checks.Error(str(error), obj=subject, id="flowq.E040")]
    return [checks.Error(problem, id="flowq.E041") for problem in digest_key.find_mixed_limits(definitions)]


@checks.register("flowq")
def check_pool(**_: Any) -> list[checks.CheckMessage]:
    return [
        checks.Warning(problem, id="flowq.W003")
        for problem in preflight.get_pool_problems(Options().concurrency)
    ]


@checks.register("flowq")
def check_command(**_: Any) -> list[checks.CheckMessage]:
    if (owner := get_commands().get("runworker")) in (None, "django_flowq"):
        return []
    return [
        checks.Warning(
            f"manage.py runworker is {owner}'s command, which hides django_flowq's.",
            hint=f"List 'django_flowq' above {owner!r} in INSTALLED_APPS, or run manage.py flowq worker.",
            id="flowq.W002",
        )
    ]


def _find_database_errors() -> Iterator[checks.CheckMessage]:
    connection: Any = database.get_connection()
    if len({router.db_for_write(model) for model in apps.get_app_config("django_flowq").get_models()}) > 1:
        yield checks.Error(
            "The database routers must send all of django_flowq's models to one alias.", id="flowq.E005"
        )
    if backend := backends.find_backend(connection):
        yield from backend.check_driver(connection)
    else:
        yield checks.Error(
            f"django_flowq needs PostgreSQL or SQLite, "
            f"and {connection.alias!r} is {connection.display_name}.",
            hint="Route the django_flowq app to a PostgreSQL or SQLite alias.",
            id="flowq.E002",
        )


@checks.register("flowq")
def check_declared_schedules(**_: Any) -> list[checks.CheckMessage]:
    problems: list[checks.CheckMessage] = []
    for task in declared.get_declaring_tasks():
        try:
            declared.build_declared_schedule(task)
        except InvalidOption as error:
            problems.append(checks.Error(f"Its schedule is invalid. {error}", obj=task.name, id="flowq.E020"))
        except ImproperlyConfigured:
            # `check_settings` reports this.
            break
    return problems


@checks.register("flowq")
def check_api_settings(**_: Any) -> list[checks.CheckMessage]:
    try:
        flowq_settings = conf.get_settings()
    except ImproperlyConfigured:  # `check_settings` reports this.
        return []
    problems = []
    if (path := flowq_settings.tenant_for_user) and not _is_callable_path(path):
        problems.append(f"FLOWQ.TENANT_FOR_USER: {path!r} is not the dotted path of a function.")
    if alias := flowq_settings.channel_layer:
        if (layer := getattr(settings, "CHANNEL_LAYERS", {}).get(alias)) is None:
            problems.append(f"FLOWQ.CHANNEL_LAYER: CHANNEL_LAYERS has no {alias!r}.")
        elif layer.get("BACKEND") == "channels.layers.InMemoryChannelLayer":
            problems.append(
                f"FLOWQ.CHANNEL_LAYER: {alias!r} is in one process's memory, so no consumer would hear "
                "from a worker. Use channels_redis, or leave CHANNEL_LAYER out."
            )
    return [checks.Error(problem, id="flowq.E001") for problem in problems]


@checks.register("flowq")
def check_django_tenants(**_: Any) -> list[checks.CheckMessage]:
    try:
        if not conf.get_settings().django_tenants:
            return []
    except ImproperlyConfigured:  # `check_settings` reports this.
        return []
    if not apps.is_installed("django_tenants"):
        problem = "'django_tenants' is not in INSTALLED_APPS."
    elif any(name.partition(".")[0] == "django_flowq" for name in getattr(settings, "TENANT_APPS", ())):
        problem = (
            "'django_flowq' must be in SHARED_APPS only: no worker reads the tables of a tenant's schema."
        )
    else:
        return []
    return [checks.Error(f"FLOWQ.DJANGO_TENANTS: {problem}", id="flowq.E001")]


def _is_callable_path(path: str) -> bool:
    try:
        return callable(import_string(path))
    except ImportError:
        return False
