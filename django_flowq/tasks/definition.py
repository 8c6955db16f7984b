"""TaskDefinition: the properties of a task that job options cannot override.

The decorators create one; enqueue and the worker read it.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from asgiref.sync import iscoroutinefunction

from django_flowq import conf, validators
from django_flowq.exceptions import InvalidOption, suggest_name
from django_flowq.options import DefaultOptions
from django_flowq.tasks import batch_types, key_digest, limits, results
from django_flowq.tasks.arguments import Arguments
from django_flowq.tasks.limits import Batch, Breaker, Concurrency, Debounce, RateLimit, Unique
from django_flowq.tasks.results import ResultCodec
from django_flowq.tasks.task_limits import TaskLimits
from django_flowq.values import type_hints

if TYPE_CHECKING:
    from django_flowq.tasks.task import Task


ErrorTypes = type[BaseException] | Iterable[type[BaseException]]


class TaskOptions(DefaultOptions, total=False):
    """The options that `@task` accepts."""

    name: str
    atomic: bool
    at_most_once: bool
    retention: float | timedelta | None
    sensitive: Iterable[str]
    encrypted: bool
    fail_on: ErrorTypes
    retry_on: ErrorTypes
    on_dead_letter: Task[Any, Any]
    expose: bool | Callable[[Any, dict[str, Any]], bool]
    start_by: float | timedelta
    if_late: Literal["dead_letter", "run"]
    concurrency: Concurrency | int | Sequence[Concurrency | int] | None
    rate_limit: RateLimit | Sequence[RateLimit] | None
    breaker: Breaker | Sequence[Breaker] | None
    unique: Unique
    debounce: Debounce
    cron: str
    every: float | timedelta
    timezone: str
    catch_up: str
    skip_if_running: bool
    jitter: float | timedelta


def _validate_error_types(option: str, value: Any) -> tuple[type[BaseException], ...]:
    classes = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise InvalidOption(option, f"expected exception classes, got {value!r:.80}.")
    return classes


def _validate_task(option: str, value: Any) -> Any:
    if not isinstance(getattr(value, "definition", None), TaskDefinition):
        raise InvalidOption(option, f"expected a function decorated with @task, got {value!r:.80}.")
    return value


DEFINITION_VALIDATORS: Mapping[str, validators.Validator] = {
    "name": validators.validate_name,
    "takes_context": validators.validate_boolean,
    "atomic": validators.validate_boolean,
    "at_most_once": validators.validate_boolean,
    "retention": lambda option, value: (
        math.inf if value is None else validators.validate_seconds(option, value)
    ),
    "sensitive": validators.validate_names,
    "encrypted": validators.validate_boolean,
    "fail_on": _validate_error_types,
    "retry_on": _validate_error_types,
    "on_dead_letter": validators.allow_none(_validate_task),
    "expose": lambda option, value: value if callable(value) else validators.validate_boolean(option, value),
    "if_late": validators.build_choice_validator("dead_letter", "run"),
    **limits.LIMIT_VALIDATORS,
    "unique": limits.build_limit_validator(Unique),
    "debounce": limits.build_limit_validator(Debounce),
}
# Validated in `schedules.save`, so that code, forms and requests share the rules.
SCHEDULE_OPTIONS = ("cron", "every", "timezone", "catch_up", "skip_if_running", "jitter")


@dataclass(frozen=True, eq=False)
class TaskDefinition:
    func: Callable[..., Any]
    name: str
    module: str
    takes_context: bool = False
    atomic: bool = False
    at_most_once: bool = False
    remote: bool = False
    # Seconds. None follows the RETENTION setting, and infinity stands for the option `retention=None`.
    retention: float | None = None
    sensitive: tuple[str, ...] = ()
    # None defers to TASK_DEFAULTS. Read `is_encrypted`.
    encrypted: bool | None = None
    fail_on: tuple[type[BaseException], ...] = ()
    retry_on: tuple[type[BaseException], ...] = ()
    on_dead_letter: Task[Any, Any] | None = None
    expose: bool | Callable[[Any, dict[str, Any]], bool] = False
    schedule: Mapping[str, Any] | None = None
    if_late: str = "dead_letter"
    # None takes the value from TASK_DEFAULTS. `limits` has the result.
    concurrency: tuple[Concurrency, ...] | None = None
    rate_limit: tuple[RateLimit, ...] | None = None
    breaker: tuple[Breaker, ...] | None = None
    unique: Unique | None = None
    debounce: Debounce | None = None
    batch: Batch | None = None
    # Traits that an integration stores with each of the task's jobs and schedules.
    traits: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if inspect.isgeneratorfunction(self.func) or inspect.isasyncgenfunction(self.func):
            raise InvalidOption("func", f"{self.name} is a generator, so calling it would not run its body.")
        if self.atomic and self.is_async:
            raise InvalidOption(
                "atomic", f"{self.name} is async, and Django's transactions need a sync handler."
            )
        if self.takes_context and not type_hints.get_signature(self.func).parameters:
            raise InvalidOption(
                "takes_context", f"{self.name} needs a first parameter to receive the context."
            )
        parameters = self.arguments.parameters
        for name in self.sensitive:
            if name not in parameters and not self.arguments.has_var_keyword:
                raise InvalidOption(
                    "sensitive", f"{self.name} has no argument {name!r}. {suggest_name(name, parameters)}"
                )
        if self.unique and self.debounce:
            raise InvalidOption("debounce", f"{self.name} cannot be unique too: one keeps the first payload.")
        if self.batch and self.at_most_once:
            raise InvalidOption("at_most_once", "it isolates each job, so a batch task cannot use it.")
        if self.batch and any(limit.stop_on_dead_letter for limit in self.concurrency or ()):
            raise InvalidOption("concurrency", "stop_on_dead_letter needs an order, and batches have none.")
        # Both raise if a key names an unknown argument.
        self._build_limits({}, is_encrypted=False)
        self.key_readers  # noqa: B018

    @cached_property
    def key_readers(self) -> dict[str, key_digest.KeyReader]:
        """The key reader, by option name, of `unique` or `debounce`."""
        return {
            option: key_digest.build_key_reader(option, limit.key, self.arguments)
            for option, limit in (("unique", self.unique), ("debounce", self.debounce))
            if limit
        }

    @property
    def limits(self) -> TaskLimits:
        """The limits under the current TASK_DEFAULTS."""
        defaults, cache = conf.get_settings().task_defaults, self._limits_cache
        if not cache or cache[0].defaults is not defaults:
            cache[:] = [self._build_limits(defaults, self.is_encrypted)]
        return cache[0]

    @cached_property
    def _limits_cache(self) -> list[TaskLimits]:
        return []

    def _build_limits(self, defaults: Mapping[str, Any], is_encrypted: bool) -> TaskLimits:
        own_limits = {option: getattr(self, option) for option in limits.LIMIT_VALIDATORS}
        return TaskLimits(
            self.name, self.arguments, own_limits, defaults, self.debounce, bool(self.batch), is_encrypted
        )

    @property
    def is_limited(self) -> bool:
        """Whether a limit can delay a job that is due."""
        return self.limits.is_limited

    @property
    def is_encrypted(self) -> bool:
        if self.encrypted is not None:
            return self.encrypted
        return bool(conf.get_settings().task_defaults.get("encrypted"))

    @cached_property
    def is_async(self) -> bool:
        return iscoroutinefunction(self.func)

    @cached_property
    def arguments(self) -> Arguments:
        parameters = list(type_hints.get_signature(self.func).parameters.values())
        parameters = parameters[1:] if self.takes_context else parameters
        if self.batch:
            parameters = [self._build_item_parameter(parameters)]
        return Arguments(self.name, parameters, self.func.__module__)

    def _build_item_parameter(self, parameters: list[inspect.Parameter]) -> inspect.Parameter:
        """Return the parameter of one job, which is an element of the handler's list parameter."""
        if len(parameters) != 1 or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
            raise InvalidOption("func", f"{self.name} must take one positional parameter: the list of items.")
        return batch_types.build_batch_item_parameter(parameters[0], self.func.__module__)

    @cached_property
    def results(self) -> ResultCodec:
        if not self.batch:
            return results.get_result_codec(self.func, self.atomic)
        hint = type_hints.get_signature(self.func).return_annotation
        return ResultCodec(batch_types.get_batch_result_type(hint, self.func.__module__))

    @cached_property
    def call(self) -> Callable[..., Any]:
        return self.func if self.batch else self.arguments.build_keyword_caller(self.func)
