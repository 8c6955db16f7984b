import pytest

from django_flowq import Flow, Job, Ref
from django_flowq.tasks import registry
from django_flowq.testing import drain
from tests.workflows import tasks

pytestmark = pytest.mark.django_db


def build_fan_out(task):
    return Flow("w", context={"items": [0, 1, 1]}).step("all", task, fan_out=Ref("items"))


@pytest.mark.parametrize("name", ["limited", "failing_key", "unique", "debounced", "batched"])
def test_fan_out_creates_job_for_every_item_despite_limits(name, configure):
    configure(QUEUES={"default": {"capacity": 1, "on_full": "drop_oldest"}})
    task = getattr(tasks, name)
    task.enqueue(1)
    workflow = build_fan_out(task).start()
    drain(advance=True)
    assert (workflow.wait(0).status, workflow.context["all"]) == ("completed", {"results": [0, 1, 1]})


@pytest.mark.parametrize("name", ["limited", "debounced", "batched"])
def test_process_without_task_keeps_its_limits(name, monkeypatch):
    task = getattr(tasks, name)
    build_fan_out(task).start()
    monkeypatch.delitem(registry.tasks, task.name)
    build_fan_out(task).start()
    rows = list(Job.objects.order_by("id").values_list("gate", "stage", "runner", "traits"))
    assert rows[:3] == rows[3:]
    assert all(gate for gate, *_ in rows)


def test_cancel_workflow_keeps_plain_job_with_same_unique_key():
    workflow = Flow.chain("w", tasks.unique.prepare(1)).start()
    job = tasks.unique.enqueue(1)
    workflow.cancel()
    assert tasks.unique.enqueue(1) == job
    assert [(drained, drained.status) for drained in drain()] == [(job, "completed")]
