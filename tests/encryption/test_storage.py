"""What is stored for encrypted tasks, and what handlers and readers get back."""

import subprocess
import sys
from decimal import Decimal
from uuid import uuid4

import pytest
from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.tasks import task as django_task

from django_flowq import Concurrency, DecryptionError, Flow, InvalidOption, Ref, encryption, task, testing
from django_flowq.integrations.celery import tasks as celery_tasks
from django_flowq.jobs import redaction, remote_leases
from django_flowq.models import DeadLetter, DigestSecret, Job, Schedule, Step
from django_flowq.models.encrypted_fields import get_encryptable_columns
from tests.encryption import encrypted as tasks
from tests.encryption.support import NEW_KEY, OLD_KEY, dump_database, read_stored_texts, store_everywhere
from tests.support.processes import build_environment
from tests.support.waiting import wait_until


def test_dump_after_secret_in_every_column_holds_no_plain_text(transactional_db):
    secret, control = f"secret{uuid4().hex}", f"control{uuid4().hex}"
    workflow = store_everywhere(secret)
    for model in apps.get_app_config("django_flowq").get_models():
        for column in get_encryptable_columns(model):
            stored_texts = read_stored_texts(model, column)
            assert stored_texts, f"Store a secret in {model.__name__}.{column}."
            assert all(text.startswith(encryption.PREFIX) for text in stored_texts), (model, column)
            if model is not DigestSecret and not column.endswith("_types"):
                assert secret in str(list(model.objects.values_list(column))), (model, column)
    tasks.plain_echo.enqueue(control)
    dump = dump_database()
    assert control.encode() in dump
    assert secret.encode() not in dump
    workflow.refresh_from_db()
    typed = {secret: Decimal(1), "other": 1}
    assert workflow.context["copy"] == workflow.context["child"]["copy"] == typed
    assert workflow.context["approval"] == typed
    durable_job = Job.objects.get(task_name=tasks.collect.name)
    assert durable_job.return_value == [typed, typed, typed, typed]


def test_enqueue_encrypted_task_round_trips_in_worker(start_worker):
    value = {"amount": Decimal("1.50"), "name": "Zoë"}
    jobs = [task.enqueue(value) for task in (tasks.echo, tasks.async_echo, tasks.atomic_echo)]
    assert jobs[0].payload == {"value": {"amount": "1.50", "name": "Zoë"}}
    start_worker()
    assert [job.wait(60).return_value for job in jobs] == [value] * 3
    # Every value has its own nonce.
    assert len(set(read_stored_texts(Job, "result"))) == 3


def test_task_defaults_encrypted_applies_unless_task_opts_out(db, configure, isolated_registry):
    configure(TASK_DEFAULTS={"encrypted": True})
    opted_out = task(name="opted_out", encrypted=False)(lambda value: value)
    assert tasks.plain_echo.enqueue("hidden").is_encrypted
    assert not opted_out.enqueue("shown").is_encrypted
    assert [text for text in read_stored_texts(Job, "payload") if "value" in text] == ['{"value":"shown"}']


@pytest.mark.parametrize("echo", [tasks.echo, tasks.plain_echo])
@pytest.mark.parametrize("strip", [str, str.strip, lambda text: text.strip(' "')])
def test_value_that_looks_like_envelope_stays_plain(db, echo, strip):
    text = strip(encryption.encrypt('"decrypted"'))
    flow = Flow("copy", context={"text": text})
    flow.step("copy", echo.prepare(Ref("text")))
    job, workflow, failed_job = echo.enqueue(text), flow.start(), tasks.plain_fail.enqueue(text)
    cancelled_job = echo.enqueue(1)
    cancelled_job.cancel(text)
    testing.drain()

    job.refresh_from_db()
    assert (job.payload["value"], job.return_value, workflow.context["copy"]) == (text, text, text)
    assert cancelled_job.error == DeadLetter.objects.get(job=failed_job).message == text.strip()
    assert "decrypted" not in str(list(Job.objects.values_list("payload__value")))


@pytest.mark.parametrize("keys", [[], pytest.param([NEW_KEY], marks=pytest.mark.long)])
def test_worker_without_key_leaves_jobs_waiting_with_reason(start_worker, configure, keys):
    flow = Flow("one", on_failed=tasks.quote_workflow)
    flow.step("echo", tasks.echo.prepare("value"))
    workflow = flow.start()
    jobs = [
        task.enqueue("value") for task in (tasks.echo, tasks.batch_echo, tasks.batch_echo, tasks.unique_echo)
    ]
    tasks.remote_echo.enqueue(value="value")
    plain_job = tasks.plain_echo.enqueue("value")
    configure(ENCRYPTION_KEYS=keys)
    assert remote_leases.lease_jobs("remote", worker="node") == []
    worker = start_worker()
    assert plain_job.wait(60).status == "completed"
    wait_until(lambda: not Job.objects.filter(runs=0).exists())
    worker.wait_for_output("ENCRYPTION_KEYS")
    worker.stop()

    for job in Job.objects.exclude(id=plain_job.id):
        assert (job.status, job.failures) == ("pending", 0)
        assert "not in this process's FLOWQ['ENCRYPTION_KEYS']" in job.waiting_reason
        with pytest.raises(DecryptionError):
            job.payload  # noqa: B018

    configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    testing.drain(advance=120)
    assert [Job.objects.get(id=job.id).return_value for job in jobs] == ["value"] * 4
    assert workflow.context["echo"] == "value"


def test_dispatch_without_key_stalls_only_encrypted_schedule(db, configure):
    for echo in (tasks.echo, tasks.plain_echo):
        echo.schedule(echo.name, every=60, payload={"value": 1})
    configure(ENCRYPTION_KEYS=[])
    testing.drain(advance=100, schedules=True)
    assert Job.objects.filter(task_name=tasks.plain_echo.name).exists()
    assert not Job.objects.filter(task_name=tasks.echo.name).exists()
    assert "ENCRYPTION_KEYS" in Schedule.objects.get(name=tasks.echo.name).error


def test_claim_of_modified_payload_does_not_run_handler(db):
    job = tasks.echo.enqueue("value")
    (stored,) = read_stored_texts(Job, "payload")
    with connection.cursor() as cursor:
        modified = stored[:30] + ("B" if stored[30] == "A" else "A") + stored[31:]
        cursor.execute("UPDATE flowq_job SET payload = %s", [modified])
    testing.drain()
    assert "failed authentication" in Job.objects.get(id=job.id).waiting_reason


def test_redaction_in_encrypted_workflow_hides_sensitive_values(db):
    flow = Flow("pay")
    flow.step("load", tasks.echo.prepare("4111111111111111"))
    flow.step("charge", tasks.fail_with_sensitive.prepare(Ref("load")), after="load")
    workflow = flow.start()
    testing.drain()
    assert workflow.steps.get(name="load").result == "4111111111111111"
    for step in redaction.redact_rows(Step.objects.all()):
        assert "4111" not in f"{step.result} {step.error}"


def test_enqueue_without_keys_raises_and_stores_nothing(db, configure):
    configure(ENCRYPTION_KEYS=[])
    with pytest.raises(ImproperlyConfigured, match="ENCRYPTION_KEYS"):
        tasks.echo.enqueue("value")
    assert not Job.objects.exists()


@pytest.mark.once
@pytest.mark.parametrize(
    ("keys", "expected_id"),
    [([], "flowq.E040"), (OLD_KEY, "flowq.E001"), (["c2hvcnQ="], "flowq.E001"), ([None], "flowq.E001")],
)
def test_check_with_missing_or_invalid_keys_reports_error(db, configure, keys, expected_id):
    configure(ENCRYPTION_KEYS=keys)
    (error,) = [error for error in checks.run_checks(tags=["flowq"]) if "ENCRYPTION_KEYS" in error.msg]
    assert error.id == expected_id
    assert OLD_KEY not in error.msg and "c2hvcnQ" not in error.msg


@pytest.mark.once
def test_check_with_limit_shared_by_plain_task_reports_error(db, isolated_registry):
    limit = Concurrency(1, key="account", name="accounts")
    for is_encrypted in (True, False):
        task(name=f"mixed {is_encrypted}", concurrency=limit, encrypted=is_encrypted)(lambda account: None)
    assert "flowq.E041" in [error.id for error in checks.run_checks(tags=["flowq"])]


@pytest.mark.long
@pytest.mark.once
def test_setup_without_encryption_does_not_import_cryptography(db, configure):
    configure(ENCRYPTION_KEYS=[])
    source = (
        "import sys, django; django.setup(); import django_flowq.jobs.execute; "
        "sys.exit('cryptography' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", source], env=build_environment(), check=True)


def test_handler_without_key_of_step_leaves_job_waiting(db, configure):
    job = tasks.collect.enqueue("value", is_restarted=True)
    configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    job.send_message("reply", "message")
    configure(ENCRYPTION_KEYS=[OLD_KEY])
    testing.drain()
    job.refresh_from_db()
    assert (job.status, job.failures) == ("pending", 0) and "ENCRYPTION_KEYS" in job.waiting_reason
    configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    testing.drain(advance=60)
    job.refresh_from_db()
    assert job.return_value == ["value", "message", "value", "value"]


def test_django_tasks_with_encrypted_default_stores_no_plain_text(db, configure, settings):
    configure(TASK_DEFAULTS={"encrypted": True})
    settings.TASKS = {"default": {"BACKEND": "django_flowq.TaskBackend"}}
    result = django_task(tasks.return_value).enqueue("private")
    testing.drain()
    result.refresh()
    assert (result.args, result.return_value) == (["private"], "private")
    assert "private" not in str(read_stored_texts(Job, "payload") + read_stored_texts(Job, "result"))


@pytest.mark.once
def test_celery_task_with_encrypted_default_is_refused(configure):
    configure(TASK_DEFAULTS={"encrypted": True})
    with pytest.raises(InvalidOption, match="a Celery task cannot be encrypted"):
        celery_tasks._define_task("celery.add", {}, acks_late=False, module=__name__)
