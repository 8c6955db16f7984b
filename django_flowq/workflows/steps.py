"""Starts steps whose dependencies are resolved, and closes those whose jobs finished. Called by `engine`."""

from collections.abc import Iterator
from functools import partial
from uuid import UUID

from django_flowq.db import database, sizes
from django_flowq.db.queries import workflow_rows
from django_flowq.db.queries.workflow_rows import FinishedJob, StepRow
from django_flowq.events import wakeups
from django_flowq.models import DeferredOutcome
from django_flowq.models.job import JobStatus
from django_flowq.models.step import CONDITION_NOT_MET, OnFailure, StepKind, StepStatus
from django_flowq.values.codec import Encoded
from django_flowq.workflows import conditions, create, history, rollback, specs, step_jobs, transitions
from django_flowq.workflows.context import RESULT_TOO_LARGE
from django_flowq.workflows.definition import FanOut
from django_flowq.workflows.history import Histories, History
from django_flowq.workflows.nodes import Node
from django_flowq.workflows.ref_resolver import RefResolver
from django_flowq.workflows.specs import CallSpec, StepSpec
from django_flowq.workflows.step_jobs import JobRequest
from django_flowq.workflows.unit_of_work import UnitOfWork


def start_steps(unit: UnitOfWork, ready_steps: list[StepRow]) -> None:
    steps = [step for step in ready_steps if step.status == StepStatus.PENDING]
    unit.prefetch(steps, "spec")
    unit.prefetch([step for step in steps if step.kind == StepKind.WAIT], "message")
    unit.load_flows(step.child_id for step in steps if step.child_id)
    histories, resolver, created = Histories(steps), RefResolver(unit, steps), []
    for step in steps:
        step_jobs.flush_if_full(unit)
        spec = unit.get_spec(step)
        try:
            if spec.when is not None and not conditions.evaluate_condition(
                spec.when, partial(resolver.read_operand, step)
            ):
                transitions.end_step(unit, step, StepStatus.SKIPPED, error=CONDITION_NOT_MET)
                unit.events.resolved_steps.append((step, False))
                continue
            if spec.call:
                _create_jobs(unit, resolver, step, spec.call, histories.get(step))
        except Exception as error:
            transitions.fail_step(unit, step, step_jobs.describe_start_error(error))
            continue
        unit.change(step, status=StepStatus.RUNNING.value, started_at=unit.now)
        if step.child_id:
            unit.events.reopened_flows.append(unit.flows[step.child_id])
        elif spec.child:
            payload = Node(spec.payload or {}, spec.payload_types)
            created.append(create.create_child(unit, step, spec.child, payload))
        elif not spec.call:
            _start_waiting(unit, step, spec)
    create.notify_created(created)


def _create_jobs(
    unit: UnitOfWork, resolver: RefResolver, step: StepRow, call: CallSpec, step_history: History
) -> None:
    step_jobs.check_payload_total(unit, step)
    task = specs.restore_task(call.task, unit.get_flow(step).tenant)
    if not (fan_out := unit.get_spec(step).fan_out):
        payload = Encoded(call.payload, call.payload_types)
        if call.refs:
            payload = step_jobs.build_payload(resolver.resolve_arguments(step, call))
        (job_id,) = step_jobs.create_step_jobs(
            unit, step, task, [(None, payload, step_history.incomplete_jobs.get((False, None)))]
        )
        unit.change(step, job_id=job_id)
        unit.set_value(step, "result", None)
        return
    items = _get_items(resolver.read(step, fan_out.path), fan_out)
    requests = _build_job_requests(
        items, fan_out.item_key, resolver.resolve_arguments(step, call), step_history
    )
    job_ids = step_jobs.create_step_jobs(unit, step, task, requests)
    unit.change(step, items_total=len(items), items_completed=len(items) - len(job_ids), items_failed=0)
    if job_ids:
        unit.change(step, job_id=job_ids[0])
    else:
        unit.events.idle_steps.append(step)


def _get_items(node: Node | None, fan_out: FanOut) -> list[Node]:
    if not (node and isinstance(node.raw, list)):
        kind = f"a value of type {type(node.raw).__name__}" if node and node.raw is not None else "nothing"
        raise ValueError(f"its fan-out needs a list at {fan_out.path!r}, and found {kind}")
    if (count := len(node.raw)) > fan_out.max_items:
        raise ValueError(f"its fan-out has {count:,} items, over its max_items of {fan_out.max_items:,}")
    return [item.as_argument() for item in node.list_items()]


def _build_job_requests(
    items: list[Node], item_key: str, shared: dict[str, Node], step_history: History
) -> Iterator[JobRequest]:
    """Yield a job for each item, except those that an earlier round completed."""
    reusable_jobs = {
        job
        for job, payload, types in history.read_columns(
            step_history.completed_jobs.values(), "payload", "payload_types"
        )
        if job.item_index in range(len(items))
        and history.is_same_value(history.get_item(payload, types, item_key), items[job.item_index])
    }
    for index, item in enumerate(items):
        if step_history.completed_jobs.get(index) not in reusable_jobs:
            predecessor = step_history.incomplete_jobs.get((False, index))
            yield index, step_jobs.build_payload({**shared, item_key: item}), predecessor


def _start_waiting(unit: UnitOfWork, step: StepRow, spec: StepSpec) -> None:
    if message := unit.read_value(step, "message"):
        transitions.complete_step(unit, step, message)
        return
    unit.change(step, status=StepStatus.WAITING.value, deadline=unit.get_deadline(spec.timeout))
    if spec.timeout:
        wakeups.notify_on_commit([wakeups.MAINTENANCE_TOPIC])


def count_finished_jobs(unit: UnitOfWork, job_ids: list[UUID]) -> None:
    finished = workflow_rows.get_finished_jobs(
        [job_id.hex for job_id in job_ids], sizes.MAX_BYTES // len(job_ids)
    )
    # A job outlives its step only if someone deleted the workflow.
    jobs = [job for job in finished if job.root_id]
    if locked_ids := unit.try_lock({job.root_id for job in jobs if job.root_id}):
        _defer_outcomes(unit, [job for job in jobs if job.root_id in locked_ids])
        jobs = [job for job in jobs if job.root_id not in locked_ids]
    unit.load_steps(job.step_id for job in jobs)
    for job in jobs:
        step_jobs.flush_if_full(unit)
        if (step := unit.steps.get(job.step_id)) and step.open_jobs:
            unit.change(step, open_jobs=step.open_jobs - 1)
            if step.status != StepStatus.ROLLING_BACK:
                _count_job(unit, step, job)
            elif job.status != JobStatus.COMPLETED and not step.rollback_error:
                unit.change(step, rollback_error=_describe_job_error(job))
            if not step.open_jobs:
                unit.events.idle_steps.append(step)


def _defer_outcomes(unit: UnitOfWork, jobs: list[FinishedJob]) -> None:
    """Leave `jobs` to a maintenance task, because a long transaction of the project may hold the lock."""
    database.get_queryset(DeferredOutcome).bulk_create(
        DeferredOutcome(job_id=UUID(job.id), root_id=UUID(job.root_id), created_at=unit.now) for job in jobs
    )
    wakeups.notify_on_commit([wakeups.MAINTENANCE_TOPIC])


def _count_job(unit: UnitOfWork, step: StepRow, job: FinishedJob) -> None:
    is_item = job.item_index is not None
    if job.status == JobStatus.COMPLETED:
        if is_item:
            unit.change(step, items_completed=step.items_completed + 1)
        else:
            unit.set_value(step, "result", _read_result(job))
        return
    if is_item:
        unit.change(step, items_failed=step.items_failed + 1)
    if not step.error and (job.status == JobStatus.FAILED or not unit.get_flow(step).ending):
        unit.change(step, error=_describe_job_error(job))
        if step.open_jobs and step.on_failure == OnFailure.HALT:
            transitions.halt_workflow(unit, step)


def _read_result(job: FinishedJob) -> Encoded:
    if job.result is None:
        return Encoded(*workflow_rows.read_jobs(("result", "result_types"), [job.id])[0])
    return Encoded(job.result, job.result_types)


def _describe_job_error(job: FinishedJob) -> str:
    item = "" if job.item_index is None else f"Item {job.item_index}: "
    cancelled = "Its job was cancelled: " if job.status == JobStatus.CANCELLED else ""
    return f"{item}{cancelled}{job.error}"


def close_steps(unit: UnitOfWork, steps: list[StepRow]) -> None:
    """Finish `steps`, whose jobs have all finished."""
    unit.prefetch(
        [step for step in steps if step.kind == StepKind.TASK and step.status == StepStatus.RUNNING], "result"
    )
    for step in steps:
        step_jobs.flush_if_full(unit)
        if step.status == StepStatus.ROLLING_BACK:
            rollback.close_rollback(unit, step)
        elif step.kind == StepKind.FAN_OUT:
            _close_fan_out(unit, step)
        elif (result := unit.read_value(step, "result")) is None:
            _close_incomplete(unit, step)
        else:
            transitions.complete_step(unit, step, result)
        if stopper_id := unit.get_flow(step).stopped_by_id:
            rollback.mark_step_idle(unit, unit.flows[stopper_id], step)


def _close_fan_out(unit: UnitOfWork, step: StepRow) -> None:
    result = history.load_history(step).gather_results(step.items_total or 0)
    if result and not step.items_failed:
        transitions.complete_step(unit, step, result)
        return
    if step.items_completed:
        transitions.assign_completion_order(unit, step)
    unit.set_value(step, "result", result)
    unit.change(step, error=step.error if result else step.error or RESULT_TOO_LARGE)
    _close_incomplete(unit, step)


def _close_incomplete(unit: UnitOfWork, step: StepRow) -> None:
    if step.error:
        transitions.fail_step(unit, step, step.error)
    else:
        transitions.end_step(unit, step, StepStatus.CANCELLED, error=transitions.STOPPED_ERROR)
