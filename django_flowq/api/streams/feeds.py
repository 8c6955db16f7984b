"""One feed for each kind of stream (job, workflow, queue): how it loads and serializes its subject.

The views and the WebSocket consumer subscribe through a feed, and the hub calls it for updates.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any
from uuid import UUID

import msgspec
from msgspec.structs import replace

from django_flowq import validators
from django_flowq.api.callers import Caller
from django_flowq.api.schemas import jobs, system, workflows
from django_flowq.api.schemas.common import serialize_time
from django_flowq.api.streams.subscription import State, Subscription
from django_flowq.db import database, querysets, sizes
from django_flowq.events import watch
from django_flowq.jobs import redaction
from django_flowq.models import Attempt, Job, Step, Workflow, job, workflow
from django_flowq.models.attempt import Outcome
from django_flowq.models.job import JobStatus
from django_flowq.workflows import context

_MAX_MISSED_RUNS = 30


class Feed:
    kind: str
    requirement: str
    # Whether to read it after any SQLite write, and not only at each poll interval.
    is_cheap = True

    def subscribe(self, caller: Caller, raw_id: str) -> Subscription:
        """Return a subscription that holds the current state, or raise ApiError."""
        subscription = self.create_subscription(caller, raw_id)
        # Marking briefly locks the row. Do it before the first event, so the lock is gone when the client
        # reacts.
        if database.get_backend().has_notifications and not subscription.is_closed:
            subscription.is_marked = subscription.key in self.mark_watched({subscription.key})
        return subscription

    def create_subscription(self, caller: Caller, raw_id: str) -> Subscription:
        raise NotImplementedError

    def mark_watched(self, keys: set[Any]) -> set[Any]:
        """Enable change notifications for `keys`. Return the keys that need not be marked again."""
        return keys

    def update(self, subscriptions: list[Subscription]) -> None:
        """Publish the current state of its subject to each subscription."""
        raise NotImplementedError


class JobFeed(Feed):
    kind, requirement = "job", "view_job"

    def create_subscription(self, caller: Caller, raw_id: str) -> Subscription:
        (first,) = map(_encode_documents, jobs.serialize_jobs([caller.get_object(Job, raw_id)]))

        def serialize(data: jobs.Job) -> Any:
            if caller.grant is None:
                return data
            return jobs.WatchedJob(id=data.id, status=data.status, progress=data.progress, result=data.result)

        return Subscription(self.kind, first.id, caller, _build_job_state(first, caller), serialize)

    def mark_watched(self, keys: set[Any]) -> set[Any]:
        return watch.mark_jobs(keys)

    def update(self, subscriptions: list[Subscription]) -> None:
        rows = database.get_queryset(Job).filter(
            querysets.InArray("id", {subscription.key for subscription in subscriptions})
        )
        # Compare the small columns first, because a payload may be megabytes.
        versions = {
            key: (
                status,
                runs + (status == JobStatus.RUNNING),
                progress and jobs.Progress(**progress),
                serialize_time(run_after),
            )
            for key, status, runs, progress, run_after in rows.values_list(
                "id", "status", "runs", "progress", "run_after"
            )
        }
        outdated: defaultdict[UUID, list[Subscription]] = defaultdict(list)
        for subscription in subscriptions:
            if versions.get(subscription.key) != _get_version(subscription.latest.data):
                outdated[subscription.key].append(subscription)
        for page in (
            sizes.load_pages(database.get_queryset(Job).filter(querysets.InArray("id", outdated)))
            if outdated
            else ()
        ):
            for data in map(_encode_documents, jobs.serialize_jobs(page)):
                for subscription in outdated.pop(data.id):
                    for state in (*_reconstruct_transitions(subscription.latest.data, data), data):
                        subscription.publish(_build_job_state(state, subscription.caller))
        for subscription in chain.from_iterable(outdated.values()):
            subscription.close()


def _encode_documents(data: jobs.Job) -> jobs.Job:
    """Pre-encode the JSON fields: subscriptions retain states, and decoded JSON is up to 25 times larger."""
    documents = {name: getattr(data, name) for name in ("payload", "result", "metadata")}
    return replace(
        data, **{name: msgspec.Raw(msgspec.json.encode(value)) for name, value in documents.items()}
    )


def _build_job_state(data: jobs.Job, caller: Caller) -> State:
    """Return the state for `caller`, without the JSON fields that a watch token does not grant."""
    if caller.grant:
        data = replace(data, payload={}, metadata={}, result=data.result if caller.grant.result else None)
    return State(data, (data.status, data.delivery_count), data.status in job.FINAL_STATUSES)


def _get_version(data: jobs.Job) -> tuple[Any, ...]:
    return data.status, data.delivery_count, data.progress, data.scheduled_at


def _reconstruct_transitions(previous: jobs.Job, current: jobs.Job) -> Iterator[jobs.Job]:
    """Yield the states between two polls, derived from the attempts. A short job may pass through several."""
    if current.delivery_count <= previous.delivery_count:
        return
    if (
        current.delivery_count == previous.delivery_count + 1
        and current.status == JobStatus.RUNNING != previous.status
    ):
        return
    first = previous.delivery_count + (previous.status != JobStatus.RUNNING)
    attempts = database.get_queryset(Attempt).filter(
        job_id=current.id, number__range=(first, current.delivery_count)
    )
    state = previous
    for attempt in redaction.redact_rows(attempts.defer("traceback")[:_MAX_MISSED_RUNS]):
        if attempt.number > state.delivery_count:
            started = serialize_time(attempt.started_at)
            state = replace(state, status=JobStatus.RUNNING.value, delivery_count=attempt.number)
            yield (state := replace(state, started_at=started, next_retry_at=None))
        if attempt.number < current.delivery_count:
            retries = state.retry_count + (attempt.outcome in (Outcome.FAILED, Outcome.TIMED_OUT))
            status = JobStatus.RETRYING if retries else JobStatus.PENDING
            yield (
                state := replace(state, status=status.value, retry_count=retries, error_message=attempt.error)
            )


class WorkflowFeed(Feed):
    kind, requirement = "workflow", "view_workflow"

    def create_subscription(self, caller: Caller, raw_id: str) -> Subscription:
        (first,) = workflows.serialize_events([caller.get_object(Workflow, raw_id)])
        return Subscription(self.kind, first.workflow_id, caller, _build_workflow_state(first, caller))

    def mark_watched(self, keys: set[Any]) -> set[Any]:
        return watch.mark_workflows(keys)

    def update(self, subscriptions: list[Subscription]) -> None:
        rows = database.get_queryset(Workflow).filter(
            querysets.InArray("id", {subscription.key for subscription in subscriptions})
        )
        current = {
            data.workflow_id: data for data in workflows.serialize_events(list(rows.only("status", "error")))
        }
        for subscription in subscriptions:
            if data := current.get(subscription.key):
                subscription.publish(_build_workflow_state(data, subscription.caller))
            else:
                subscription.close()


def _build_workflow_state(data: workflows.WorkflowEvent, caller: Caller) -> State:
    is_final = data.status in workflow.FINAL_STATUSES
    phase = (data.status, *(step.detail for step in data.steps))
    if caller.grant is None:
        return State(data, phase, is_final)
    includes_result = is_final and bool(caller.grant.result)
    result = _load_step_results(data.workflow_id) if includes_result else None
    watched = workflows.WatchedWorkflow(
        workflow_id=data.workflow_id,
        status=data.status,
        steps=[
            workflows.WatchedStep(
                **{name: getattr(step, name) for name in workflows.WatchedStep.__struct_fields__}
            )
            for step in data.steps
        ],
        result=result,
        result_omitted=includes_result and result is None,
    )
    return State(watched, phase, is_final)


def _load_step_results(workflow_id: UUID) -> dict[str, Any] | None:
    """Return the completed steps' results.

    Exclude the workflow's input and child steps, whose result is a context.
    """
    completed_steps = database.get_queryset(Step).filter(
        workflow_id=workflow_id, status=Step.Status.COMPLETED
    )
    names = completed_steps.exclude(kind=Step.Kind.CHILD).values_list("name", flat=True)
    if (workflow_context := context.get_contexts([workflow_id]).get(workflow_id)) is None:
        return None
    redactor = redaction.load_redactor(Workflow(id=workflow_id))
    return redactor.redact_mapping({name: workflow_context.get(name) for name in names})


class QueueFeed(Feed):
    """Polls the backlog, so that watching a queue adds no cost to its jobs."""

    kind, requirement, is_cheap = "queue", "view_job", False

    def create_subscription(self, caller: Caller, raw_id: str) -> Subscription:
        name = validators.validate_name("queue", raw_id)
        return Subscription(
            self.kind, name, caller, _build_queue_state(system.get_queue_stats(caller.tenant), name)
        )

    def update(self, subscriptions: list[Subscription]) -> None:
        by_tenant = defaultdict(list)
        for subscription in subscriptions:
            by_tenant[subscription.caller.tenant].append(subscription)
        for tenant, tenant_subscriptions in by_tenant.items():
            queues = system.get_queue_stats(tenant)
            for subscription in tenant_subscriptions:
                subscription.publish(_build_queue_state(queues, subscription.key))


def _build_queue_state(queues: dict[str, system.QueueStats], name: str) -> State:
    return State(queues.get(name) or system.QueueStats(queue=name), None)


JOBS, WORKFLOWS, QUEUES = JobFeed(), WorkflowFeed(), QueueFeed()
BY_KIND: dict[str, Feed] = {feed.kind: feed for feed in (JOBS, WORKFLOWS, QUEUES)}
