"""Calls a claimed job's handler. The worker's executors and `testing` call it.

The stages are the breaker check, `job_started`, middleware, argument decoding, the handler and result
encoding. The outcome is left on the ClaimedJob for `finalize`, which an atomic task calls itself.
"""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.apps import apps
from django.db import DatabaseError

from django_flowq import json_codec, signals
from django_flowq.db import database
from django_flowq.db.records import ClaimedJob, Failure, expand_batches
from django_flowq.exceptions import ClaimLost, InvalidPayload, PermanentError, Snooze, Suspended
from django_flowq.jobs import batches, failures, finalize, job_tenant, middleware
from django_flowq.jobs.context import Context, Runtime
from django_flowq.limits import breakers
from django_flowq.models import Job
from django_flowq.models.attempt import Outcome
from django_flowq.tasks.arguments import OutdatedHandler, UnknownArgument
from django_flowq.tasks.definition import TaskDefinition
from django_flowq.values import conversions, descriptors
from django_flowq.values.decoding import UnknownType

logger = logging.getLogger("django_flowq")

run_scope: Callable[[ClaimedJob], AbstractContextManager[object]] | None = None
"""Set by an error tracker's integration. It surrounds a run's receivers, middleware and handler."""


def execute_job(run: ClaimedJob, runtime: Runtime) -> None:
    """Call the handler in this thread, and set `run.result` or `run.failure`."""
    execute = _execute_for_tenant if run.tenant else _execute
    if run_scope is None:
        execute(run, runtime)
        return
    with run_scope(run):
        execute(run, runtime)


async def aexecute_job(run: ClaimedJob, definition: TaskDefinition, runtime: Runtime) -> None:
    """Like `execute_job`, for an async handler on this event loop."""
    aexecute = _aexecute_for_tenant if run.tenant else _aexecute
    if run_scope is None:
        await aexecute(run, definition, runtime)
        return
    with run_scope(run):
        await aexecute(run, definition, runtime)


def _execute_for_tenant(run: ClaimedJob, runtime: Runtime) -> None:
    try:
        with job_tenant.activate_tenant(run.tenant):
            _execute(run, runtime)
    except BaseException as error:
        if not run.failure:
            set_failure(run, error)


async def _aexecute_for_tenant(run: ClaimedJob, definition: TaskDefinition, runtime: Runtime) -> None:
    try:
        async with job_tenant.aactivate_tenant(run.tenant):
            await _aexecute(run, definition, runtime)
    except BaseException as error:
        set_failure(run, error)


def _execute(run: ClaimedJob, runtime: Runtime) -> None:
    definition = run.definition
    if definition is None:
        run.failure = Failure(Outcome.HANDLER_MISSING, f"This worker has no task named {run.task_name!r}.")
        return
    if run.gate and _block_if_breaker_open(run):
        return
    try:
        if run.job:
            _send_job_started(run)
        if definition.atomic:
            _execute_atomically(run, definition, runtime)
        elif (value := _call_through_middleware(run, definition, runtime)) is not None:
            _store_result(run, definition, value)
        if run.waits:
            raise Suspended
    except BaseException as error:
        set_failure(run, error)
    if run.gate:
        _record_breaker_outcome(run)


async def _aexecute(run: ClaimedJob, definition: TaskDefinition, runtime: Runtime) -> None:
    if run.gate and _block_if_breaker_open(run):
        return
    try:
        if run.job:
            await sync_to_async(_send_job_started)(run)
        if (value := await _acall_through_middleware(run, definition, runtime)) is not None:
            _store_result(run, definition, value)
        if run.waits:
            raise Suspended
    except BaseException as error:
        set_failure(run, error)
    if run.gate:
        _record_breaker_outcome(run)


def set_failure(run: ClaimedJob, error: BaseException) -> None:
    """Set the failure of `run` and its batch members from `error`, unless its completion has committed."""
    if run.is_recorded:
        if isinstance(error, Exception):
            _log_error_after_commit(run, error)
        return
    if isinstance(error, Suspended) and not run.waits:
        error = PermanentError("Suspended was raised by the handler, and not by one of this job's steps.")
    failure = failures.build_failure(error, run.definition, run.interruption)
    if run.batch_members and run.definition and run.definition.sensitive:
        # The error may quote any item, and it is stored on every one of them.
        failure = _redact_failure(failure, run, run.definition)
    for member in expand_batches([run]):
        if not member.has_item_failure:
            member.result, member.failure = None, failure
    _copy_times_to_batch_members(run)


def _log_error_after_commit(run: ClaimedJob, error: Exception) -> None:
    message = "%s %s completed, and then its on_commit callback failed."
    if run.definition and run.definition.sensitive:
        failure = _redact_failure(failures.build_failure(error, run.definition), run, run.definition)
        logger.error(f"{message}\n%s", run.task_name, run.id, failure.traceback)
    else:
        logger.error(message, run.task_name, run.id, exc_info=error)


def _redact_failure(failure: Failure, run: ClaimedJob, definition: TaskDefinition) -> Failure:
    payloads = [json_codec.decode(member.payload) for member in expand_batches([run])]
    return failures.redact_arguments(failure, payloads, definition.sensitive)


def _block_if_breaker_open(run: ClaimedJob) -> bool:
    if run.breakers and breakers.is_locally_open(run):
        for member in expand_batches([run]):
            member.is_blocked_by_breaker = True
    return run.is_blocked_by_breaker


def _store_result(run: ClaimedJob, definition: TaskDefinition, value: Any) -> None:
    if run.waits:
        # The handler caught the suspension, so `value` comes from code that should not have run.
        return
    if definition.batch:
        batches.assign_item_results(expand_batches([run]), definition, value)
    else:
        run.result, run.result_types = definition.results.encode(value)


def _record_breaker_outcome(run: ClaimedJob) -> None:
    _copy_times_to_batch_members(run)
    if run.breakers:
        breakers.count_locally(expand_batches([run]))


def _copy_times_to_batch_members(run: ClaimedJob) -> None:
    ended_ns = time.monotonic_ns()
    for member in run.batch_members or ():
        member.started_ns, member.ended_ns, member.is_recorded = run.started_ns, ended_ns, run.is_recorded


def _send_job_started(run: ClaimedJob) -> None:
    for member in expand_batches([run]):
        signals.job_started.emit(Job, job=member.job)


def _execute_atomically(run: ClaimedJob, definition: TaskDefinition, runtime: Runtime) -> None:
    """Call the handler and record its completion in one transaction."""
    with database.atomic(savepoint=True):
        # Registered first, so that an error in one of the handler's on_commit callbacks cannot undo it.
        database.after_commit(partial(_mark_recorded, run))
        if (value := _call_through_middleware(run, definition, runtime)) is not None:
            _store_result(run, definition, value)
        run.ended_ns = time.monotonic_ns()
        _copy_times_to_batch_members(run)
        try:
            lost_runs = finalize.finalize_jobs(runtime.lease_owner, expand_batches([run]))
        except DatabaseError as error:
            if database.get_backend().is_statement_missing(error):
                # The handler ran DEALLOCATE ALL. The connection prepares nothing from now on.
                raise Snooze(0) from error
            raise
        if lost_runs:
            raise ClaimLost
        runtime.begin_commit(run)
    _mark_recorded(run)


def _mark_recorded(run: ClaimedJob) -> None:
    run.is_recorded, run.is_committing = True, False


def _call_through_middleware(run: ClaimedJob, definition: TaskDefinition, runtime: Runtime) -> Any:
    if layers := middleware.get_hooks().run:
        return middleware.call_layers(
            layers, Context(run, runtime), lambda context: _call_handler(run, definition, context)
        )
    return _call_handler(run, definition, Context(run, runtime) if definition.takes_context else None)


def _call_handler(run: ClaimedJob, definition: TaskDefinition, context: Context | None) -> Any:
    if definition.is_async and context:
        context.results  # noqa: B018  Read here, because the event loop may not query.
    if definition.batch:
        call = async_to_sync(definition.call) if definition.is_async else definition.call
        return (
            call(*_get_context_args(definition, context), items)
            if (items := _decode_items(run, definition))
            else None
        )
    arguments = _decode_arguments(run, definition)
    if definition.is_async:
        return async_to_sync(definition.call)(*_get_context_args(definition, context), **arguments)
    return definition.call(context, **arguments) if definition.takes_context else definition.call(**arguments)


async def _acall_through_middleware(run: ClaimedJob, definition: TaskDefinition, runtime: Runtime) -> Any:
    if not (layers := middleware.get_hooks().run):
        return await _acall_handler(
            run, definition, Context(run, runtime) if definition.takes_context else None
        )

    async def call_handler(context: Context) -> Any:
        if run.interruption:
            raise run.interruption
        return await _acall_handler(run, definition, context)

    return await middleware.acall_layers(layers, Context(run, runtime), call_handler)


async def _acall_handler(run: ClaimedJob, definition: TaskDefinition, context: Context | None) -> Any:
    if context and run.step_id and definition.takes_context:
        await sync_to_async(getattr)(context, "results")
    if definition.batch:
        items = await sync_to_async(_decode_items)(run, definition)
        return await definition.call(*_get_context_args(definition, context), items) if items else None
    if (
        definition.arguments.has_models
        or descriptors.has_models(run.payload_types)
        or _get_callback_model_label(run)
    ):
        arguments = await sync_to_async(_decode_arguments)(run, definition)
    else:
        arguments = _decode_arguments(run, definition)
    return await definition.call(*_get_context_args(definition, context), **arguments)


def _get_context_args(definition: TaskDefinition, context: Context | None) -> tuple[Context | None, ...]:
    return (context,) if definition.takes_context else ()


def _decode_items(run: ClaimedJob, definition: TaskDefinition) -> list[Any]:
    return batches.decode_items(
        expand_batches([run]), definition, lambda member: _decode_arguments(member, definition)
    )


def _decode_arguments(run: ClaimedJob, definition: TaskDefinition) -> dict[str, Any]:
    if label := _get_callback_model_label(run):
        try:
            keys = json_codec.decode(run.payload)
            return {name: conversions.fetch_row(apps.get_model(label), key) for name, key in keys.items()}
        except ValueError as error:
            raise InvalidPayload(f"{run.task_name}: {error}.") from None
    try:
        return definition.arguments.decode(run.payload, run.payload_types)
    except (UnknownArgument, UnknownType) as error:
        raise OutdatedHandler(str(error)) from None


def _get_callback_model_label(run: ClaimedJob) -> str | None:
    """Return the label of the model whose instance a callback receives, whatever its annotations are."""
    return json_codec.decode(run.traits).get("callback") if run.traits else None
