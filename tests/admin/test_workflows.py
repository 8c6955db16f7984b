import re
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from django_flowq import Flow, Ref
from django_flowq.admin import graph_layout, workflows
from django_flowq.models import DeadLetter, Job, Workflow
from django_flowq.testing import drain
from tests.admin.console import get_admin_url
from tests.admin.tasks import each_item, note, refuse


def get_graph_links(page):
    svg = page.html.partition('id="flowq-graph"')[2].partition("</svg>")[0]
    return {
        name: link for link, name in re.findall(r'<a href="([^"]+)">\s*<rect[^>]+>\s*<text[^>]+>(\w+)', svg)
    }


def test_graph_shows_step_statuses_and_links(console):
    flow = Flow("order", context={"sizes": [1, 2, 3]})
    flow.step("first", note.prepare())
    flow.step("resize", each_item, after=["first"], fan_out=Ref("sizes"))
    flow.step("child", Flow.chain("inner", note.prepare()), after=["first"])
    flow.wait_for("confirmed", after=["resize", "child"], timeout=600)
    flow.step("last", note.prepare(), after=["confirmed", "first"])
    workflow = flow.start()
    drain()
    page = console.open_detail(workflow)
    for message in (
        "resize completed 3/3",
        "confirmed waiting",
        "last pending",
        "Waits for a message; times out in",
    ):
        assert message in page.text
    assert page.html.count("marker-end") == 6
    links = get_graph_links(page)
    assert set(links) == {"first", "resize", "child"}
    assert links["first"] == get_admin_url(Job, "change", workflow.steps.get(name="first").job_id)
    assert len(console.get(links["resize"]).row_ids) == 3
    assert f"Part of{workflow.id}" in console.get(links["child"]).text
    assert console.get(links["first"]).click_link("first").url == page.url


def test_cancel_then_retry_workflow_completes_it(console):
    workflow = Flow.chain("two", note.prepare(), note.prepare()).start()
    page = console.open_detail(workflow).click_button("Cancel").submit()
    assert console.open_list(Workflow, status="cancelled").row_ids == [workflow.pk]
    assert page.buttons == ["Retry"]
    assert "Retried 1 workflow." in page.click_button("Retry").submit().text
    drain()
    assert console.open_list(Workflow, status="completed", q=str(workflow.pk)).row_ids == [workflow.pk]


def test_replay_step_dead_letter_retries_workflow(console):
    Flow.chain("one", refuse.prepare("no")).start()
    drain()
    form = console.open_detail(DeadLetter.objects.get()).click_link("Replay")
    assert "its workflow is retried" in form.text
    form.submit()
    assert Workflow.objects.get().status == "running"


def test_open_large_workflow_lists_failed_steps_first(console, monkeypatch):
    monkeypatch.setattr(workflows, "MAX_DISPLAYED_STEPS", 2)
    workflow = Flow.chain("long", note.prepare(), note.prepare(), refuse.prepare("the last one")).start()
    drain()
    page = console.open_detail(workflow)
    assert "too large to draw" in page.text
    assert "2 of 3 steps are shown" in page.text
    assert page.response.context["steps"][0]["step"].status == "failed"


@pytest.mark.once
@settings(max_examples=60)
@given(st.lists(st.sets(st.integers(0, 14), max_size=4), min_size=1, max_size=15))
def test_compute_layout_never_overlaps_steps_or_edges(parents):
    dependencies = {
        str(n): [str(parent) for parent in indexes if parent < n] for n, indexes in enumerate(parents)
    }
    layout = graph_layout.compute_layout(dependencies)
    corners = layout.corners.values()
    for x, y in corners:
        assert 0 <= x <= layout.width - graph_layout.NODE_WIDTH
        assert 0 <= y <= layout.height - graph_layout.NODE_HEIGHT
    for (x1, y1), (x2, y2) in combinations(corners, 2):
        assert abs(x1 - x2) > graph_layout.NODE_WIDTH or abs(y1 - y2) > graph_layout.NODE_HEIGHT
    assert all(
        layout.corners[parent][0] < layout.corners[name][0]
        for name in dependencies
        for parent in dependencies[name]
    )
    assert len(layout.edges) == sum(map(len, dependencies.values()))
    for edge in layout.edges:
        for level, right in re.findall(r",(\d+)H(\d+)", edge)[:-1]:
            crossed = (y for x, y in corners if x + graph_layout.NODE_WIDTH == int(right))
            assert not any(y <= int(level) <= y + graph_layout.NODE_HEIGHT for y in crossed)
