"""A backend for `django.tasks`, so that code written for Django's Tasks API runs on a flowq worker.

Django loads a backend at the first `@task`, possibly before models can be imported, so the modules that need
models are imported lazily.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, lru_cache
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.tasks import Task as DjangoTask
from django.tasks import TaskResult
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask
from django.tasks.signals import task_enqueued
from django.utils.json import normalize_json

from django_flowq import options, signals, validators
from django_flowq.exceptions import InvalidOption
from django_flowq.options import Backoff
from django_flowq.tasks import registry
from django_flowq.tasks.factory import define_task
from django_flowq.tasks.task import Task
lazy from django_flowq.integrations import django_tasks_results
lazy from django_flowq.integrations.django_tasks_execution import arun_task, run_task, send_task_finished
lazy from django_flowq.jobs.enqueue import enqueue
lazy from django_flowq.models import Job

if TYPE_CHECKING:
    AnyTask = DjangoTask[Any, Any]
    AnyResult = TaskResult[Any, Any]
else:
    AnyTask, AnyResult = DjangoTask, TaskResult

_OPTION_VALIDATORS = {
    name: options.DEFAULT_OPTION_VALIDATORS[name] for name in ("max_attempts", "timeout", "backoff")
}

django_tasks_by_name: dict[str, AnyTask] = {}
"""Each Django task, by the name of the flowq task that runs it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskWithOptions(AnyTask):
    """Django's Task with extra options for `@task`. None selects the backend's default."""

    max_attempts: int | None = None
    timeout: float | timedelta | None = None
    backoff: Backoff | None = None


class TaskBackend(BaseTaskBackend):
    """Stores each `django.tasks` call as a job. OPTIONS takes `max_attempts`, `timeout` and `backoff`."""

    task_class = TaskWithOptions
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def validate_task(self, task: AnyTask) -> None:
        """Validate and register `task`. Django calls this for every new Task, in workers too."""
        super().validate_task(task)
        try:
            validators.validate_name("queue_name", task.queue_name)
            _get_task_options(task)
        except InvalidOption as error:
            raise InvalidTask(str(error)) from None
        _get_flowq_task(task)

    def enqueue(self, task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> AnyResult:
        """Store a job, in the caller's transaction if there is one."""
        super().validate_task(task)
        job_options = self._defaults | _get_task_options(task)
        flowq_task = _apply_options(
            _get_flowq_task(task), queue_name=task.queue_name, priority=int(task.priority), **job_options
        )
        traits: dict[str, Any] = {"backend": self.alias}
        if task.run_after is not None:
            flowq_task = flowq_task.using(run_after=task.run_after)
            traits["run_after"] = task.run_after.isoformat()
        if _is_declared_elsewhere(task):
            traits["adopter"] = f"{__name__}.adopt"
        call = flowq_task.prepare_json({"args": normalize_json(args), "kwargs": normalize_json(kwargs)})
        result = django_tasks_results.build_result(enqueue(call.with_links(traits=traits)), task)
        task_enqueued.send_robust(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> AnyResult:
        """Return the current result, from any process. `result_id` is the job's id."""
        return django_tasks_results.load_result(result_id)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        if not apps.is_installed("django_flowq"):
            problem = f"TASKS[{self.alias!r}] needs 'django_flowq' in INSTALLED_APPS."
            return [checks.Error(problem, id="flowq.E022")]
        try:
            self._defaults  # noqa: B018
        except ImproperlyConfigured as error:
            return [checks.Error(str(error), id="flowq.E022")]
        return []

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        raw_options = {str(name).lower(): value for name, value in self.options.items()}
        try:
            return validators.validate_options(
                raw_options, _OPTION_VALIDATORS, f"TASKS.{self.alias}.OPTIONS."
            )
        except InvalidOption as error:
            raise ImproperlyConfigured(str(error)) from None


def adopt(name: str) -> None:
    """Register a task that was declared for another backend and enqueued with `using(backend=...)`.

    Job rows store this function's dotted path in `traits["adopter"]`, so it must keep its name.
    """
    if task := _find_django_task(name):
        _get_flowq_task(task)


def _find_django_task(name: str) -> AnyTask | None:
    module, _, attribute = name.rpartition(".")
    value = getattr(sys.modules.get(module), attribute, None)
    return value if isinstance(value, DjangoTask) else None


def _is_declared_elsewhere(task: AnyTask) -> bool:
    return (_find_django_task(task.module_path) or task).backend != task.backend


def _get_task_options(task: AnyTask) -> dict[str, Any]:
    raw_options = {
        name: value for name in _OPTION_VALIDATORS if (value := getattr(task, name, None)) is not None
    }
    return validators.validate_options(raw_options, _OPTION_VALIDATORS)


@lru_cache(maxsize=1024)
def _apply_options(flowq_task: Task[Any, Any], **job_options: Any) -> Task[Any, Any]:
    """Cached, because a Task object caches the column values that its jobs share."""
    return flowq_task.using(**job_options)


def _get_flowq_task(task: AnyTask) -> Task[Any, Any]:
    name = task.module_path
    if (
        name not in django_tasks_by_name
        or django_tasks_by_name[name].func is not task.func
        or name not in registry.tasks
    ):
        # Code written for Django's API does not expect retries.
        raw_options = {"name": name, "takes_context": True, "max_attempts": 1}
        registry.register_task(define_task(_build_handler(task), raw_options, module=task.func.__module__))
        django_tasks_by_name[name] = task
        signals.job_failed.connect(_report_failure)
    return registry.tasks[name]


def _build_handler(task: AnyTask) -> Callable[..., Any]:
    def handle(context: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return run_task(task, context, args, kwargs)

    async def ahandle(context: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return await arun_task(task, context, args, kwargs)

    return ahandle if iscoroutinefunction(task.func) else handle


def _report_failure(job: Job, exception: BaseException | None = None, **_: Any) -> None:
    if job.task_name in django_tasks_by_name:
        send_task_finished(job, exception)
