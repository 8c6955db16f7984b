import pytest

from django_flowq import DeadLetter, Flow, Job, Step, Workflow
from django_flowq.jobs import retention
from django_flowq.testing import drain
from tests.workflows import tasks
from tests.workflows.support import build_diamond, build_waiting_flow, run
from tests.workflows.tasks import echo, get_recorded_labels, inject_failures

pytestmark = pytest.mark.django_db


def test_prune_keeps_workflow_with_unfinished_callback():
    workflow = Flow("w", on_completed=tasks.record_completion).wait_for("go").start()
    workflow.send("go")
    list(retention.prune_finished(0))
    drain(raise_errors=True)
    assert get_recorded_labels() == ["w ended completed"]
    list(retention.prune_finished(0))
    assert not Workflow.objects.exists()


def test_prune_deletes_whole_trees_and_keeps_needed_ones():
    inject_failures("b")
    run(Flow("old").step("sub", Flow.chain("child", echo, echo)))
    failed, live = run(build_diamond()), build_waiting_flow().start()
    drain()
    assert sum(retention.prune_finished(0)) == 2
    assert set(Workflow.objects.all()) == {failed, live}
    assert Job.objects.count() == 4
    DeadLetter.objects.all().purge()
    assert sum(retention.prune_finished(0)) == 3
    assert set(Step.objects.values_list("workflow", flat=True)) == {live.id}
