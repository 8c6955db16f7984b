"""A name that only REMOTE_TASKS allows stays remote, even in a process that has Python code by that name."""

import pytest

from django_flowq.models import Job
from django_flowq.tasks import registry
from django_flowq.tasks.factory import define_task
from django_flowq.testing import drain

NAME = "billing.jobs.refund"
STEPS = [{"name": "a", "task_name": "api.echo"}, {"name": "b", "task_name": NAME, "depends_on": ["a"]}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("jobs", {"task_name": NAME}),
        ("workflows", {"name": "w", "steps": STEPS}),
        ("cron", {"name": "n", "task_name": NAME, "every_secs": 60}),
    ],
)
def test_remote_pattern_never_runs_python_task(api, configure, monkeypatch, path, body):
    configure(REMOTE_TASKS=["billing.*"])
    api.post(path, body, 201)
    # The worker has imported a module that the web process has not.
    ran = []
    monkeypatch.setitem(registry.tasks, NAME, define_task(lambda: ran.append(True), {"name": NAME}))
    drain(schedules=True, advance=60)
    assert (ran, Job.objects.get(task_name=NAME).status) == ([], "pending")
