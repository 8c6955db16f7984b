"""An operator's decision about a job whose history does not fit the code, for `Job.resolve_mismatch`."""

from collections.abc import Mapping

from django_flowq import validators
from django_flowq.db import database
from django_flowq.durable import suspensions
from django_flowq.durable.history import MISMATCH
from django_flowq.exceptions import InvalidOption, InvalidState, suggest_name
from django_flowq.models import Checkpoint, ChildLink, Job, Message, ids


def resolve_mismatch(job: Job, renames: Mapping[str, str] | None) -> None:
    """Apply `renames` to the stored steps, or without any ignore the missing steps. Then resume `job`."""
    new_name_by_old = {old: validators.validate_name("renames", new) for old, new in (renames or {}).items()}
    with database.atomic(savepoint=True):
        locked_job = database.get_queryset(Job).select_for_update(no_key=True).get(id=job.id)
        waits = suspensions.get_waits(locked_job.suspension) if locked_job.is_suspended else []
        if not (wait := next((wait for wait in waits if wait.kind == MISMATCH), None)):
            raise InvalidState(f"Job {job.id} is not waiting because of a history mismatch.")
        if not new_name_by_old:
            steps = database.get_queryset(Checkpoint).filter(job_id=job.id, name__in=wait.missing_steps)
            steps.update(is_optional=True)
            if wait.name in wait.missing_steps:
                # The code needs the name for a step of another kind.
                new_name_by_old[wait.name] = f"{wait.name[:230]} (replaced {ids.new_id().hex[-8:]})"
        for old_name, new_name in new_name_by_old.items():
            _rename_step(job, old_name, new_name)
        suspensions.end_sleeps([job.id])
    job.refresh_from_db(using=database.get_alias())


def _rename_step(job: Job, old_name: str, new_name: str) -> None:
    steps = database.get_queryset(Checkpoint).filter(job_id=job.id)
    if steps.filter(name=new_name).exists():
        raise InvalidOption("renames", f"job {job.id} already has a step {new_name!r}.")
    if not steps.filter(name=old_name).update(name=new_name):
        suggestion = suggest_name(old_name, steps.values_list("name", flat=True))
        raise InvalidOption("renames", f"job {job.id} has no step {old_name!r}. {suggestion}")
    for model in (ChildLink, Message):
        database.get_queryset(model).filter(job_id=job.id, step_name=old_name).update(step_name=new_name)
