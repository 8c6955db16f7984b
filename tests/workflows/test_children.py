import pytest

from django_flowq import Flow, Job, Ref, Workflow
from tests.workflows.support import run
from tests.workflows.tasks import echo, read_context

pytestmark = pytest.mark.django_db


def test_child_reads_parent_context_and_returns_its_own():
    child = Flow("child", context={"own": 1}).step("inner", echo.prepare(Ref("_parent.a")))
    child.step("sees", read_context.prepare("_parent"), after="inner")
    workflow = run(Flow("parent").step("a", echo.prepare(7)).step("sub", child, after="a"), tenant="acme")
    assert workflow.context == {"a": 7, "sub": {"own": 1, "inner": 7, "sees": {"a": 7}}}
    inner = workflow.children.get()
    assert (inner.tenant, inner.parent_step.name, inner.context["_parent"]["a"]) == ("acme", "sub", 7)
    assert set(Job.objects.values_list("tenant", flat=True)) == {"acme"}


def test_children_nested_eight_levels_complete():
    flow = Flow("deepest").step("s", echo.prepare(Ref("_parent." * 8 + "top")))
    for _ in range(8):
        flow = Flow("level", context={"top": 1}).step("s", flow)
    assert run(flow).status == "completed"
    assert Workflow.objects.get(name="deepest").context["s"] == 1


def test_cancel_child_fails_parent_step():
    workflow = Flow("parent").step("sub", Flow("child").wait_for("never")).start()
    assert workflow.children.get().cancel("Not needed.")
    assert workflow.wait(0).status == "failed"
    assert workflow.error.endswith("ended as cancelled: Not needed.")
