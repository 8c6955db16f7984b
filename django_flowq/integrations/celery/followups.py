"""Defines flowq's own tasks for Celery, which do in a job what Celery's worker and beat do inline.

Whatever such a task publishes or stores commits with its outcome, so it is safe to run again after a crash.
"""

from collections.abc import Callable
from typing import Any

from django_flowq.integrations.celery.outbox import Outbox, current_outbox
from django_flowq.integrations.celery.tasks import HOOK_TRAITS
from django_flowq.tasks import registry
from django_flowq.tasks.factory import define_task
from django_flowq.tasks.task import Call, Task

NAME_PREFIX = "flowq.celery."
# Above every Celery priority, so that a backlog does not delay it.
PRIORITY = 1_000


def define_followup(name: str, **options: Any) -> Callable[[Callable[..., None]], Task[Any, Any]]:
    """Register `function(outbox, **arguments)` as a task, with the options of `@task`."""

    def register(function: Callable[..., None]) -> Task[Any, Any]:
        def handle(context: Any, **arguments: Any) -> None:
            run = context.claimed_job
            outbox = run.attachment = Outbox(run, is_open=True)
            with current_outbox.set(outbox):
                function(outbox, **arguments)
            outbox.is_complete = True

        task_options = {"name": NAME_PREFIX + name, "takes_context": True, "priority": PRIORITY, **options}
        return registry.register_task(define_task(handle, task_options, traits=HOOK_TRAITS))

    return register


def build_followup_call(task: Task[Any, Any], queue_name: str, tenant: str, **arguments: Any) -> Call:
    return task.using(queue_name=queue_name, tenant=tenant).prepare_json(arguments)
