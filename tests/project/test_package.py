"""What a user installs, and the names that their code depends on."""

import inspect
import operator
import os
import re
import subprocess
import sys
import zipfile

import pytest
from django.core.management import call_command
from django.dispatch import Signal
from hatchling.builders.wheel import WheelBuilder

import django_flowq
from django_flowq import DeadLetter, Job, signals
from django_flowq.testing import FakeContext
from tests.support.processes import ROOT

pytestmark = pytest.mark.once

MEMBERS = {
    "Backoff": "exponential linear fixed",
    "Context": "progress checkpoint acheckpoint",
    "DeadLetter": "replay areplay",
    "Flow": "step wait_for chain start astart",
    "Job": "wait await_ cancel acancel return_value",
    "Schedule": "pause apause resume aresume run_now arun_now",
    "Task": "enqueue aenqueue enqueue_many aenqueue_many using prepare schedule aschedule",
    "Worker": "start stop",
    "Workflow": "wait await_ cancel acancel retry aretry send asend mermaid context",
}
NAMES = [
    *MEMBERS, "task", "batch_task", "enqueue_many", "aenqueue_many", "Ref", "Attempt", "Breaker",
    "Concurrency", "Debounce", "RateLimit", "Unique", "InvalidPayload", "PermanentError", "Retry", "Snooze",
    "WaitTimeout",
]  # fmt: skip
SIGNALS = [
    "job_enqueued", "job_started", "job_progressed", "job_completed", "job_retrying", "job_failed",
    "job_cancelled", "job_dropped", "job_lost_claim", "jobs_promoted", "jobs_recovered", "workflow_finished",
    "worker_started", "worker_stopped", "worker_error", "database_connected", "database_disconnected",
    "any_event",
]  # fmt: skip
ATTRIBUTES = {
    "Job": "status result error progress attempts created_at started_at finished_at is_duplicate task_name "
    "payload queue_name",
    "Attempt": "number worker started_at finished_at outcome category traceback",
    "DeadLetter": "job reason",
    "Workflow": "steps",
}
CALLER = """
from django_flowq import Context, Ref, task
@task
def greet(name: str) -> None: ...
@task(takes_context=True)
async def count(context: Context, to: int) -> None: ...
greet.enqueue("Ada")
greet.prepare(Ref("person.name"))
count.using(priority=1).enqueue(to=3)
greet.enqueue(1)  # wrong
count.using(priority=1).enqueue()  # wrong
greet.using(priorty=1)  # wrong
"""


def is_documented(member):
    text = member.__doc__ or ""
    # Dataclasses and models with no docstring are given their signature as one.
    is_generated = inspect.isclass(member) and text.startswith(f"{member.__name__}(")
    return bool(text) and not is_generated


def test_wheel_contains_exactly_the_package_files(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        wheel_files = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "django_flowq").rglob("*") if path.is_file())
    assert wheel_files == {path.relative_to(ROOT).as_posix() for path in files if path.suffix != ".pyc"}
    for part in ("migrations/0001_initial.py", "templates/", "static/", "py.typed"):
        assert any(name.startswith(f"django_flowq/{part}") for name in wheel_files), part


def test_makemigrations_finds_no_changes(db):
    call_command("makemigrations", "django_flowq", "--check", "--dry-run")


def test_public_names_exist_and_have_docstrings():
    assert set(NAMES) <= set(django_flowq.__all__)
    members = [f"{owner}.{name}" for owner, names in MEMBERS.items() for name in names.split()]
    objects = {path: operator.attrgetter(path)(django_flowq) for path in [*django_flowq.__all__, *members]}
    for model, names in {Job: ["cancel"], DeadLetter: ["replay", "purge", "summary"]}.items():
        for name in (*names, *(f"a{name}" for name in names)):
            objects[f"{model.__name__}.objects.{name}"] = getattr(model.objects.all(), name)
    assert [path for path, member in objects.items() if not is_documented(member)] == []


def test_public_attributes_and_signals_exist():
    for owner, names in ATTRIBUTES.items():
        assert set(names.split()) <= set(dir(getattr(django_flowq, owner)))
    context_attributes = {
        "job_id",
        "attempt",
        "tenant",
        "scheduled_for",
        "log",
        "cancelled",
        "stopping",
        "results",
    }
    assert context_attributes <= set(dir(FakeContext()))
    assert [name for name in SIGNALS if not isinstance(getattr(signals, name, None), Signal)] == []


@pytest.mark.long
def test_mypy_rejects_only_invalid_calls(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)
    # Reading Django's stubs would take many times as long, and these types do not depend on them.
    flags = ["--no-site-packages", "--follow-imports=silent", "--config-file="]
    run = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, "caller.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    expected_lines = [
        str(number) for number, line in enumerate(CALLER.splitlines(), 1) if line.endswith("# wrong")
    ]
    assert re.findall(r"^caller.py:(\d+): error", run.stdout, re.MULTILINE) == expected_lines, (
        run.stdout + run.stderr
    )
