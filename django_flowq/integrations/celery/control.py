"""Answers Celery's `control` and `inspect` commands from the database, for the transport.

Each host with a live worker process is one node, named `celery@<host>`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from celery.utils.functional import maybe_list
from django.db.models import QuerySet

from django_flowq.db import querysets
from django_flowq.exceptions import InvalidOption
from django_flowq.integrations.celery import get_app, messages, revocations, tasks, worker
from django_flowq.integrations.celery.blocking import allow_in_event_loop
from django_flowq.integrations.celery.followups import NAME_PREFIX
from django_flowq.integrations.celery.interruptions import PURGE_REASON
from django_flowq.jobs import leases, terminate
from django_flowq.models import Job, WorkerProcess
from django_flowq.models.job import JobStatus, Stage
from django_flowq.validators import to_utc

type Node = list[WorkerProcess]
# A command acts once, and returns a function that gives each node's reply.
type Replier = Callable[[Node], Any]

_PURGE_BATCH_SIZE = 5_000
_MAX_LISTED_JOBS = 10_000


@allow_in_event_loop
def run_command(name: str, arguments: dict[str, Any], destination: Collection[str] | None) -> list[Any]:
    """Run the command `name`, and return a `{node name: reply}` for each node in `destination`."""
    if name not in _COMMANDS:
        raise InvalidOption(name, f"flowq:// does not support this command. It has: {', '.join(_COMMANDS)}.")
    get_reply = _COMMANDS[name](**arguments)
    nodes: defaultdict[str, Node] = defaultdict(list)
    for process in leases.get_active_leases():
        nodes[worker.get_node_name(process.name.rpartition(":")[0])].append(process)
    return [{name: get_reply(node)} for name, node in nodes.items() if not destination or name in destination]


@allow_in_event_loop
def count_messages(queue_name: str) -> int:
    return _get_waiting_jobs(queue_name).count()


@allow_in_event_loop
def purge_queue(queue_name: str) -> int:
    """Cancel the waiting Celery jobs of a queue, and return their number."""
    pages = querysets.iterate_id_pages(_get_waiting_jobs(queue_name), _PURGE_BATCH_SIZE)
    return sum(len(terminate.terminate_waiting_jobs(page, PURGE_REASON)) for page in pages)


def _get_celery_jobs() -> QuerySet[Job]:
    tasks.register_tasks()
    names = [name for name in get_app().tasks if not name.startswith(NAME_PREFIX)]
    return revocations.get_unfinished_jobs().filter(task_name__in=names)


def _get_waiting_jobs(queue_name: str) -> QuerySet[Job]:
    return _get_celery_jobs().filter(queue_name=queue_name, stage__isnull=False)


def _describe_job(job: Job, node: Node) -> dict[str, Any]:
    """Return the keys of Celery's `Request.info`. It never deserializes the body."""
    message = messages.load_message(get_app(), job.payload)
    pids = {process.id: int(process.name.rpartition(":")[2]) for process in node}
    return {
        "id": job.payload.get("id") or str(job.id),
        "name": job.task_name,
        "type": job.task_name,
        "args": job.payload.get("args") or [],
        "kwargs": job.payload.get("kwargs") or {},
        "hostname": worker.get_node_name(node[0].name.rpartition(":")[0]),
        "time_start": job.started_at and to_utc(job.started_at).timestamp(),
        "acknowledged": job.status == JobStatus.RUNNING and "at_most_once" in job.get_traits(),
        "delivery_info": message.delivery_info,
        "worker_pid": pids.get(job.holder or 0),
    }


def _list_active(node: Node) -> list[dict[str, Any]]:
    jobs = _get_celery_jobs().filter(status=JobStatus.RUNNING, holder__in=[process.id for process in node])
    return [_describe_job(job, node) for job in jobs]


def _list_scheduled(node: Node) -> list[dict[str, Any]]:
    jobs = _get_celery_jobs().filter(stage=Stage.SCHEDULED).order_by("run_after")[:_MAX_LISTED_JOBS]
    return [
        {
            "eta": to_utc(job.run_after).isoformat(),
            "priority": job.priority,
            "request": _describe_job(job, node),
        }
        for job in jobs
        if any(process.serves_queue(job.queue_name) for process in node)
    ]


def _list_registered(taskinfoitems: Collection[str] = (), **_: Any) -> Replier:
    tasks.register_tasks()
    names = []
    for name, task in sorted(get_app().tasks.items()):
        fields = taskinfoitems or ("exchange", "routing_key", "rate_limit")
        values = [f"{field}={value}" for field in fields if (value := getattr(task, field, None)) is not None]
        if not name.startswith("celery."):
            names.append(f"{name} [{' '.join(values)}]" if values else name)
    return lambda node: names


def _query_tasks(ids: Collection[str], **_: Any) -> Replier:
    return lambda node: {info["id"]: ["active", info] for info in _list_active(node) if info["id"] in ids}


def _revoke(task_id: Any, terminate: bool = False, **_: Any) -> Replier:
    task_ids = list(map(str, maybe_list(task_id) or ()))
    stopped_ids = revocations.revoke_tasks(task_ids, terminate)
    if terminate:
        return lambda node: {"ok": f"terminate: {', '.join(stopped_ids) or 'tasks unknown'}"}
    return lambda node: {"ok": f"tasks {', '.join(task_ids)} flagged as revoked"}


def _revoke_by_stamps(headers: dict[str, Any], terminate: bool = False, **_: Any) -> Replier:
    was_stopped = revocations.revoke_stamps(headers, terminate)
    if terminate:
        return lambda node: {"ok": f"headers {headers} {'revoked' if was_stopped else 'were not terminated'}"}
    return lambda node: {"ok": f"headers {headers} flagged as revoked, but not terminated"}


_COMMANDS: dict[str, Callable[..., Replier]] = {
    "ping": lambda **_: lambda node: {"ok": "pong"},
    "active": lambda **_: _list_active,
    # A prefetched job is listed as active: it starts or is released within a quarter of a second.
    "reserved": lambda **_: lambda node: [],
    "scheduled": lambda **_: _list_scheduled,
    "registered": _list_registered,
    "revoked": lambda **_: lambda node: revocations.list_revoked_ids(),
    "query_task": _query_tasks,
    "revoke": _revoke,
    "revoke_by_stamped_headers": _revoke_by_stamps,
}
