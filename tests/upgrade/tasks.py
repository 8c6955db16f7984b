"""Tasks that both 0.1.2 and the current code import, so they may use only 0.1.2's public API."""

from django_flowq import PermanentError, Snooze, task
from tests.app.models import Entry
from tests.project.tasks import record
from tests.support.file_barrier import FileBarrier


@task(name="upgrade.block")
def block(barrier: str) -> str:
    FileBarrier(barrier).arrive_and_wait()
    return "unblocked"


@task(name="upgrade.poll")
def poll(barrier: str) -> str:
    """Snooze until `barrier` opens, which keeps a worker claiming and recording."""
    FileBarrier(barrier).arrive()
    if not FileBarrier(barrier).is_open:
        raise Snooze(0.01)
    return "polled"


@task(name="upgrade.fail_before_upgrade", takes_context=True)
def fail_before_upgrade(context, label: str) -> list[str]:
    first_label = context.checkpoint("first", lambda: record(f"{label} 1"))
    if not Entry.objects.filter(label="upgraded").exists():
        raise PermanentError("The upgrade has not happened.")
    return [first_label, record(f"{label} 2")]


@task(name="upgrade.echo")
def echo(value):
    return value
