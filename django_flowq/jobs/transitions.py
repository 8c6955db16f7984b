"""The follow-ups of a job's state change.

`rows`, `claim`, `finalize`, `terminate`, `scheduling` and `progress` write a change, describe it with a
`describe_*` function, and pass that to `apply_follow_ups`. To add a follow-up, add a field to `StateChange`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from uuid import UUID

import msgspec

from django_flowq import signals
from django_flowq.db import database
from django_flowq.db.partitions import Partition
from django_flowq.db.queries.finalize import Transition
from django_flowq.db.queries.stages import TerminatedJob
from django_flowq.db.records import ClaimedJob
from django_flowq.events import counters, publish, wakeups
from django_flowq.jobs import batches, durable_hooks, outcome_hooks, owners
from django_flowq.limits import admission, breakers, deduplication, depth_counter, rate_limits
from django_flowq.models import Job
from django_flowq.models.attempt import Outcome
from django_flowq.models.job import FINAL_STATUSES, JobStatus
from django_flowq.signals import Event

_SIGNAL_BY_STATUS: Mapping[str, Event] = {
    JobStatus.COMPLETED: signals.job_completed,
    JobStatus.RETRYING: signals.job_retrying,
    JobStatus.FAILED: signals.job_failed,
    JobStatus.CANCELLED: signals.job_cancelled,
}


class StateChange(msgspec.Struct, kw_only=True):
    """What must follow one transition of a set of jobs. An empty field skips its follow-up."""

    job_ids: Sequence[UUID] = ()

    # One queue name for each job that started, or stopped, waiting.
    entered_queues: Sequence[str] = ()
    left_queues: Sequence[str] = ()

    topics: Collection[wakeups.Topic] = ()
    # The topic whose notification was part of the change's own statement.
    notified_topic: wakeups.Topic | None = None
    # The jobs that no other transaction can see before this one commits.
    inserted_ids: Sequence[UUID] = ()

    watched_statuses: Sequence[tuple[UUID, str]] = ()

    metric: str = ""
    counted_runs: Sequence[ClaimedJob] = ()
    terminations: Sequence[TerminatedJob] = ()

    # Sent for each of `job_ids`, with the `exception` argument unless `exceptions` is None.
    job_signal: Event | None = None
    exceptions: Mapping[UUID, BaseException | None] | None = None
    # Sent once, with all `job_ids`.
    bulk_signal: Event | None = None

    finished_owned_ids: Sequence[UUID] = ()
    # The runs whose outcome was recorded. Those with an outcome hook are passed to it.
    recorded_runs: Sequence[ClaimedJob] = ()

    # For durable functions. The last two may include jobs that are neither children nor parents.
    suspended_runs: Sequence[ClaimedJob] = ()
    finished_child_ids: Sequence[UUID] = ()
    cancelled_parent_ids: Sequence[UUID] = ()

    # Jobs with a limit key that ran, that were released before they started, or that ended while waiting.
    limited_runs: Sequence[ClaimedJob] = ()
    limited_releases: Sequence[ClaimedJob] = ()
    limited_terminations: Sequence[TerminatedJob] = ()


def apply_follow_ups(*changes: StateChange) -> None:
    """Apply the follow-ups of `changes`. Call it once, in the transaction that wrote them.

    The depth counter, owners, outcome hooks and limits write in that transaction. The others are deferred
    until it commits. The order matters in three places:

    - wake-ups precede signals, so that a slow receiver does not delay a worker;
    - a job's signal precedes its owner's, such as `workflow_finished`;
    - owners lock their rows before breakers and rate windows are locked, or two workers could deadlock.
    """
    for change in changes:
        _adjust_queue_depth(change)
        _wake_workers(change)
        _notify_watchers(change)
        _increment_counters(change)
        _send_signals(change)
    _notify_owners(changes)
    for change in changes:
        _call_durable_hooks(change)
    _call_outcome_hooks(changes)
    _update_limits(changes)


def _adjust_queue_depth(change: StateChange) -> None:
    if change.entered_queues:
        depth_counter.adjust_queue_depth(+1, change.entered_queues)
    if change.left_queues:
        depth_counter.adjust_queue_depth(-1, change.left_queues)


def _wake_workers(change: StateChange) -> None:
    if change.topics:
        notify = partial(wakeups.notify_now, change.topics, change.notified_topic)
        database.after_commit(notify, change.inserted_ids)


def _notify_watchers(change: StateChange) -> None:
    if change.watched_statuses:
        publish.publish_status_changes("job", change.watched_statuses)


def _increment_counters(change: StateChange) -> None:
    if change.counted_runs:
        counters.count_runs(change.metric, change.counted_runs)
    if jobs := change.terminations:
        counters.increment(change.metric, [(job.tenant, job.queue_name) for job in jobs])


def _send_signals(change: StateChange) -> None:
    if change.job_signal:
        publish.send_job_signal(change.job_signal, change.job_ids, change.exceptions)
    if change.bulk_signal and change.job_ids:
        database.after_commit(partial(change.bulk_signal.emit, Job, job_ids=change.job_ids))


def _notify_owners(changes: Sequence[StateChange]) -> None:
    # In one call, so that an owner can lock all the parents in a consistent order.
    if job_ids := [job_id for change in changes for job_id in change.finished_owned_ids]:
        owners.handle_finished_jobs(job_ids)


def _call_durable_hooks(change: StateChange) -> None:
    if change.suspended_runs:
        durable_hooks.get_hooks().suspend_jobs(change.suspended_runs)
    if change.finished_child_ids:
        durable_hooks.get_hooks().handle_finished_jobs(change.finished_child_ids)
    if change.cancelled_parent_ids:
        durable_hooks.get_hooks().handle_cancelled_jobs(change.cancelled_parent_ids)


def _call_outcome_hooks(changes: Sequence[StateChange]) -> None:
    for hook, runs in outcome_hooks.group_runs(
        run for change in changes for run in change.recorded_runs
    ).items():
        hook.record_outcomes(runs)
    if job_ids := [job.id for change in changes for job in change.terminations]:
        outcome_hooks.record_terminations(job_ids)


def _update_limits(changes: Sequence[StateChange]) -> None:
    runs = [run for change in changes for run in change.limited_runs]
    releases = [run for change in changes for run in change.limited_releases]
    terminations = [job for change in changes for job in change.limited_terminations]
    if runs:
        breakers.record_outcomes(batches.group_by_call(runs))
        rate_limits.adjust_reservations(runs, started=True)
    if releases:
        rate_limits.adjust_reservations(releases, started=False)
        deduplication.restore_debounce_keys({run.id for run in releases})
    if runs or releases or terminations:
        traits_by_task: dict[str, str | None] = {job.task_name: None for job in terminations}
        traits_by_task |= {run.task_name: run.traits for run in runs + releases}
        queue_names = {job.queue_name for job in terminations} | {run.queue_name for run in runs + releases}
        admission.wake_shared_limits(traits_by_task, queue_names)


def describe_insertion(
    job_ids: list[UUID],
    queue_names: list[str],
    topics: Collection[wakeups.Topic],
    notified_topic: wakeups.Topic | None,
) -> StateChange:
    """New jobs. `queue_names` has an entry for each one whose queue has a capacity."""
    return StateChange(
        job_ids=job_ids,
        entered_queues=queue_names,
        topics=topics,
        notified_topic=notified_topic,
        inserted_ids=job_ids,
        job_signal=signals.job_enqueued,
    )


def describe_promotion(partition_by_job: Mapping[UUID, Partition]) -> StateChange:
    """From scheduled to due."""
    return StateChange(
        job_ids=list(partition_by_job),
        topics=set(partition_by_job.values()),
        bulk_signal=signals.jobs_promoted,
    )


def describe_claim(runs: list[ClaimedJob]) -> StateChange:
    """From waiting to running.

    The claim has committed, and has adjusted the depth counter itself: `limits.admission`, which is below
    this package, owns the transaction of a limited claim. `execute` sends `job_started`.
    """
    return StateChange(watched_statuses=[(run.id, JobStatus.RUNNING) for run in runs if run.watched])


def describe_release(
    released: Sequence[tuple[UUID, str, bool, Partition]], runs: Iterable[ClaimedJob]
) -> StateChange:
    """From running back to waiting. `released` is what `stages.reset_claims` returned for `runs`."""
    job_ids = {job_id for job_id, *_ in released}
    return StateChange(
        entered_queues=[partition.queue_name for *_, partition in released],
        topics={partition for *_, partition in released},
        watched_statuses=[(job_id, status) for job_id, status, is_watched, _ in released if is_watched],
        limited_releases=[run for run in runs if run.gate and run.id in job_ids],
    )


def describe_progress(is_watched_by_job: Mapping[UUID, bool]) -> StateChange:
    """Still running, with a new `progress`."""
    return StateChange(
        job_ids=list(is_watched_by_job),
        watched_statuses=[
            (job_id, JobStatus.RUNNING) for job_id, is_watched in is_watched_by_job.items() if is_watched
        ],
        job_signal=signals.job_progressed,
    )


def describe_outcome(
    transition: Transition, runs: list[ClaimedJob], topics: Collection[wakeups.Topic] = ()
) -> StateChange:
    """From running to `transition.status`. `topics` wake the workers of the jobs that wait again."""
    status = transition.status
    change = StateChange(
        topics=topics,
        watched_statuses=[(run.id, status) for run in runs if run.watched],
        recorded_runs=runs,
        limited_runs=[run for run in runs if run.gate],
    )
    if status in FINAL_STATUSES:
        change.finished_owned_ids = [run.id for run in runs if run.step_id]
        change.finished_child_ids = [run.id for run in runs if run.traits and run.is_child]
        if status == JobStatus.CANCELLED:
            change.cancelled_parent_ids = [run.id for run in runs]
    else:
        if transition.outcome == Outcome.SUSPENDED:
            change.suspended_runs = runs
        change.entered_queues = [run.queue_name for run in runs]
    # A snooze, a loss or a missing handler uses no attempt, and is neither counted nor signalled.
    if status in FINAL_STATUSES or transition.uses_attempt:
        change.metric, change.counted_runs = status, runs
        if (signal := _SIGNAL_BY_STATUS[status]).has_receivers:
            change.job_signal, change.job_ids = signal, [run.id for run in runs]
            change.exceptions = {run.id: run.failure.exception for run in runs if run.failure} or None
    return change


def describe_termination(jobs: list[TerminatedJob], status: str, signal: Event) -> StateChange:
    """From waiting to the final `status`."""
    durable_ids = [job.id for job in jobs if job.may_be_durable]
    return StateChange(
        finished_child_ids=durable_ids,
        cancelled_parent_ids=durable_ids if status == JobStatus.CANCELLED else (),
        job_ids=[job.id for job in jobs],
        left_queues=[job.queue_name for job in jobs],
        watched_statuses=[(job.id, status) for job in jobs if job.watched],
        metric=status,
        terminations=jobs,
        job_signal=signal,
        exceptions={},
        finished_owned_ids=[job.id for job in jobs if job.is_step],
        limited_terminations=[job for job in jobs if job.is_limited],
    )
