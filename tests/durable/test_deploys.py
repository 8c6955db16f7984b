"""Code that changes while a job is suspended."""

from functools import partial

import pytest

from django_flowq import InvalidOption, InvalidState, Retry, task
from django_flowq.testing import drain
from tests.durable.tasks import get_labels, record

pytestmark = pytest.mark.django_db

CHARGE_STEP = "charge"


@pytest.fixture
def deploy(isolated_registry):
    def register_handler(handler):
        isolated_registry.pop("deployed", None)
        return task(name="deployed", takes_context=True)(handler)

    return register_handler


def original(context):
    context.checkpoint("charge", partial(record, "charge"))
    for index in range(2):
        context.checkpoint(f"mail {index}", partial(record, "mail"))
    context.wait_for_message("input")


def inserted(context):
    context.checkpoint("audit", partial(record, "audit"))
    original(context)


def inserted_before_constant(context):
    context.checkpoint("audit", partial(record, "audit"))
    context.checkpoint(name=CHARGE_STEP, fn=partial(record, "charge"))
    for index in range(2):
        context.checkpoint(f"mail {index}", partial(record, "mail"))


def renamed(context):
    context.checkpoint("charge card", partial(record, "charge"))
    for index in range(2):
        context.checkpoint(f"mail {index}", partial(record, "mail"))
    return {"charge": context.wait_for_message("input")}


def renamed_with_declaration(context):
    context.rename_step("charge", "charge card")
    inserted_step = context.checkpoint("audit", partial(record, "audit"))
    return [inserted_step, renamed(context)]


def changed_kind(context):
    context.sleep_for("charge", 0)
    for index in range(2):
        context.checkpoint(f"mail {index}", partial(record, "mail"))


def patched(context):
    if context.is_patched("use invoices"):
        context.checkpoint("invoice", partial(record, "invoice"))
        context.wait_for_message("input")
    else:
        original(context)


@pytest.fixture
def resume_with(deploy):
    """resume_with(handler) resumes a job that `original` has suspended, and returns it."""
    job = deploy(original).enqueue()
    drain()
    job.send_message("input")

    def resume(handler, advance=False):
        deploy(handler)
        drain(advance=advance)
        job.refresh_from_db()
        return job

    return resume


@pytest.mark.parametrize("handler", [inserted, inserted_before_constant, renamed_with_declaration])
def test_resume_with_compatible_code_runs_only_new_step(resume_with, handler):
    assert resume_with(handler).status == "completed"
    assert get_labels() == ["charge", "mail", "mail", "audit"]


@pytest.mark.parametrize("handler", [renamed, changed_kind])
def test_resume_with_mismatch_waits_until_code_fits(resume_with, handler):
    job = resume_with(handler, advance=30)
    assert (job.status, job.failures) == ("pending", 0)
    assert "the stored steps ['charge'] are gone or have another kind" in job.waiting_reason
    assert resume_with(original, advance=600).status == "completed"
    assert get_labels() == ["charge", "mail", "mail"]


@pytest.mark.parametrize(
    ("handler", "renames", "charge_count"),
    [(renamed, {"charge": "charge card"}, 1), (renamed, None, 2), (changed_kind, None, 1)],
)
def test_resolve_mismatch_resumes_job(resume_with, handler, renames, charge_count):
    resume_with(handler).resolve_mismatch(renames)
    assert resume_with(handler).status == "completed"
    assert get_labels().count("charge") == charge_count


def test_resolve_mismatch_with_invalid_input_raises(resume_with):
    job = resume_with(renamed)
    with pytest.raises(InvalidOption, match="Did you mean 'charge'"):
        job.resolve_mismatch({"chrage": "charge card"})
    with pytest.raises(InvalidOption, match="already has"):
        job.resolve_mismatch({"charge": "mail 0"})
    job.cancel()
    with pytest.raises(InvalidState):
        job.resolve_mismatch()


def test_is_patched_separates_old_jobs_from_new(resume_with, deploy):
    assert resume_with(patched).status == "completed"
    job = deploy(patched).enqueue()
    drain()
    job.send_message("input")
    assert drain()[0].status == "completed"
    assert get_labels() == ["charge", "mail", "mail", "invoice"]


def test_retry_before_first_suspension_detects_mismatch(deploy):
    def handler(context):
        context.checkpoint("charge", partial(record, "charge"))
        raise Retry(after=60)

    job = deploy(handler).enqueue()
    drain()
    deploy(renamed)
    job.run_now()
    assert drain()[0].is_suspended
    assert get_labels() == ["charge"]


def test_plain_checkpoints_that_differ_by_attempt_do_not_mismatch(deploy):
    def handler(context):
        context.checkpoint(str(context.attempt), partial(record, "run"))
        if context.attempt == 1:
            raise Retry(after=0)

    deploy(handler).enqueue()
    assert drain()[0].status == "completed"


def test_nested_checkpoint_is_not_missing_once_outer_has_finished(deploy):
    def handler(context):
        context.checkpoint("outer", lambda: context.checkpoint(str(1), partial(record, "inner")))
        context.sleep_for("sleep", 1)
        return context.is_patched("patch") and context.checkpoint("last", partial(record, "last"))

    deploy(handler).enqueue()
    assert drain(advance=60)[0].return_value == "last"
