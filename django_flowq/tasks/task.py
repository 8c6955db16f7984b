"""Task and Call, the public objects for enqueueing. Their methods delegate to `jobs` and `schedules`."""

from collections.abc import Callable, Iterable, Mapping
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, Unpack
from uuid import UUID

import msgspec
from asgiref.sync import markcoroutinefunction, sync_to_async
from django.db.models import Model

from django_flowq import conf, json_codec, options, validators
from django_flowq.exceptions import InvalidOption
from django_flowq.options import JobOptions
from django_flowq.tasks.arguments import Arguments
from django_flowq.tasks.definition import TaskDefinition
from django_flowq.tasks.tenant_context import get_current_tenant
from django_flowq.values import conversions
lazy from django_flowq.jobs.enqueue import enqueue, enqueue_many
lazy from django_flowq.schedules.save import save_for_task

if TYPE_CHECKING:
    from django_flowq.jobs.rows import RowTemplate
    from django_flowq.models import Job, Schedule


# Error tracker integrations register here to learn which values they must not send.
sensitive_call_observers: list[Callable[[Call], None]] = []


class Deferred:
    """An argument whose value a workflow supplies later."""


class Call(msgspec.Struct, frozen=True, gc=False):
    """A task with validated arguments and options, ready to become a job or a workflow step."""

    task: Task[Any, Any]
    payload: str
    # Arguments omitted from the payload. None marks a fan-out's `item`.
    deferred: Mapping[str, Deferred | None] | None = None
    # Job columns that link the job to its step or schedule.
    links: Mapping[str, Any] | None = None
    # The payload's type descriptor. See values.descriptors.
    payload_types: str | None = None
    # The tenant that was current when the call was prepared. Its job takes it, unless the task names one.
    prepared_tenant: str = ""

    def __post_init__(self) -> None:
        if sensitive_call_observers and self.task.definition.sensitive:
            for observer in sensitive_call_observers:
                observer(self)

    @property
    def task_name(self) -> str:
        return self.task.name

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments as they will be stored: plain JSON values by name."""
        return dict(json_codec.decode(self.payload))

    @property
    def typed_arguments(self) -> dict[str, Any]:
        """The arguments as the handler will receive them. Model instances load their fields lazily."""
        return self._resolved_arguments.decode(
            self.payload, self.payload_types, conversions.make_lazy_instance
        )

    @property
    def _resolved_arguments(self) -> Arguments:
        arguments = self.task.definition.arguments
        return arguments.without_parameters(frozenset(self.deferred)) if self.deferred else arguments

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(self.task.options.get("metadata") or {})

    def using(self, **options: Unpack[JobOptions]) -> Call:
        """Return a copy of this call with `options` overridden."""
        return msgspec.structs.replace(self, task=self.task.using(**options))

    def with_metadata(self, **entries: Any) -> Call:
        """Return a copy of this call with `entries` added to its metadata (`context.metadata`)."""
        return self.using(metadata=self.metadata | entries)

    def with_arguments(self, **arguments: Any) -> Call:
        """Return a copy of this call with some arguments replaced by plain JSON values."""
        payload, types = self._resolved_arguments.encode_edit(
            self.arguments | arguments, self.arguments, self.payload_types
        )
        return msgspec.structs.replace(self, payload=payload, payload_types=types)

    def with_links(self, **columns: Any) -> Call:
        """Return a copy of this call with `columns` added to `links`."""
        return msgspec.structs.replace(self, links={**(self.links or {}), **columns})

    def __repr__(self) -> str:
        # The payload may be sensitive.
        return f"<Call {self.task.name}>"


class Task[**P, R]:
    """A function that can run as a job, created by `@task`. Calling it runs the function directly."""

    def __init__(self, definition: TaskDefinition, option_overrides: Mapping[str, Any]) -> None:
        self.definition = definition
        self.name = definition.name
        self.func: Callable[..., R] = definition.func
        self.option_overrides = option_overrides
        self.template: RowTemplate | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        return self.func(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def wrap_function(self) -> Task[P, R]:
        """Copy the function's name and docstring to this task, and mark it as async if the function is."""
        update_wrapper(self, self.func, updated=())
        if self.definition.is_async:
            markcoroutinefunction(self)
        return self

    @property
    def options(self) -> dict[str, Any]:
        """The effective options: built-in defaults, overridden by TASK_DEFAULTS, `@task`, then `using()`."""
        return {**options.BUILT_IN_DEFAULTS, **conf.get_settings().task_defaults, **self.option_overrides}

    def using(self, **changes: Unpack[JobOptions]) -> Task[P, R]:
        """Return a copy of this task with its job options overridden."""
        validated = validators.validate_options(changes, options.JOB_OPTION_VALIDATORS)
        if self.definition.at_most_once and validated.get("max_attempts", 1) != 1:
            raise InvalidOption("max_attempts", f"{self.name} is at_most_once, so it has one attempt.")
        if self.definition.retention == 0 and validated.get("idempotency_key") is not None:
            raise InvalidOption(
                "idempotency_key",
                f"{self.name} has retention=0, so no row would hold the key after a success.",
            )
        return Task(self.definition, {**self.option_overrides, **validated})

    def prepare(self, *args: P.args, **kwargs: P.kwargs) -> Call:
        """Validate the arguments and return a call, for `enqueue_many` or a workflow step."""
        arguments = self.definition.arguments
        named = arguments.bind_arguments(args, kwargs)
        deferred: dict[str, Deferred | None] = {
            name: value for name, value in named.items() if issubclass(type(value), Deferred)
        }
        if "item" in arguments.required and "item" not in named:
            deferred["item"] = None
        if not deferred:
            return self._build_call(named)
        for name in deferred:
            arguments.check_known(name)
        resolved = {name: value for name, value in named.items() if name not in deferred}
        payload, types = arguments.without_parameters(frozenset(deferred)).encode(resolved)
        return Call(self, payload, deferred, None, types)

    def _build_call(self, arguments: Mapping[str, Any]) -> Call:
        payload, types = self.definition.arguments.encode(arguments)
        return Call(self, payload, None, None, types, get_current_tenant())

    def prepare_json(self, payload: Any) -> Call:
        """Return a call from arguments in their stored form: plain JSON values by name."""
        return Call(
            self, self.definition.arguments.encode_json(payload), prepared_tenant=get_current_tenant()
        )

    def prepare_callback(self, instance: Model) -> Call:
        """Return a call that passes `instance` as the first argument, regardless of its annotation."""
        first_parameter = next(iter(self.definition.arguments.parameters), None)
        payload = json_codec.encode({} if first_parameter is None else {first_parameter: instance.pk})
        return Call(self, payload, links={"traits": {"callback": instance._meta.label}})

    def enqueue(self, *args: P.args, **kwargs: P.kwargs) -> Job:
        """Store a job, in the caller's transaction if there is one."""
        return enqueue(self._build_call(self.definition.arguments.bind_arguments(args, kwargs)))

    async def aenqueue(self, *args: P.args, **kwargs: P.kwargs) -> Job:
        """See `enqueue`."""
        return await sync_to_async(self.enqueue)(*args, **kwargs)

    def enqueue_many(self, arguments: Iterable[Mapping[str, Any]]) -> list[UUID]:
        """Store a job for each dict of arguments, atomically, and return their ids in order."""
        if self.option_overrides.get("idempotency_key") is not None:
            raise InvalidOption(
                "idempotency_key",
                "one key for many calls would skip all but the first. Give each its own: "
                "django_flowq.enqueue_many(task.using(idempotency_key=...).prepare(...) for ...).",
            )
        return enqueue_many(map(self._build_call, arguments))

    async def aenqueue_many(self, arguments: Iterable[Mapping[str, Any]]) -> list[UUID]:
        """See `enqueue_many`."""
        return await sync_to_async(self.enqueue_many)(arguments)

    def schedule(self, name: str, **rule: Any) -> Schedule:
        """Create or update the schedule `name`, which enqueues this task by `cron=` or `every=`."""
        return save_for_task(self, name, **rule)

    async def aschedule(self, name: str, **rule: Any) -> Schedule:
        """See `schedule`."""
        return await sync_to_async(self.schedule)(name, **rule)
