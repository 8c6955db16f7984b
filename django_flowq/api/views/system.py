"""The routes for tasks, queues, statistics, metrics and health probes."""

from datetime import UTC, datetime
from uuid import UUID

from django.db import Error as DatabaseError
from django.http import HttpResponse

from django_flowq import conf, validators
from django_flowq.api import authentication, openapi, permissions
from django_flowq.api.authentication import AccessLevel
from django_flowq.api.errors import ApiError
from django_flowq.api.schemas import system
from django_flowq.api.viewsets import FlowqViewSet, route
from django_flowq.db import database
from django_flowq.integrations import prometheus
from django_flowq.limits import pause
from django_flowq.models import Job
from django_flowq.monitoring import stats
from django_flowq.monitoring.stats import Stats


class System(FlowqViewSet):
    @route("GET api/v1/tasks", "view_job")
    def list_tasks(self) -> system.TasksResponse:
        """List the tasks that may be named over HTTP."""
        return system.TasksResponse(
            permissions.get_exposed_task_names(), list(conf.get_settings().remote_tasks)
        )

    @route("GET api/v1/stats", "view_job")
    def get_stats(self, query: system.TenantQuery) -> Stats:
        """Read the running totals."""
        return stats.get_stats(self.caller.resolve_tenant(query.tenant_id))

    @route("GET api/v1/queues", "view_job")
    def list_queues(self, query: system.TenantQuery) -> system.QueuesResponse:
        """Read each queue's backlog."""
        return system.QueuesResponse(
            list(system.get_queue_stats(self.caller.resolve_tenant(query.tenant_id)).values())
        )

    @route("POST api/v1/queues/{queue}/pause", "pause_queue")
    def pause_queue(self, queue: str, query: system.TenantQuery) -> system.QueueStats:
        """Hold the caller's jobs in a queue. Running ones finish."""
        queue, tenant = validators.validate_name("queue", queue), self.caller.resolve_tenant(query.tenant_id)
        pause.pause_queue(queue, tenant=tenant)
        return system.get_queue_stats(tenant).get(queue) or system.QueueStats(queue=queue, paused=True)

    @route("POST api/v1/queues/{queue}/resume", "pause_queue")
    def resume_queue(self, queue: str, query: system.TenantQuery) -> system.QueueStats:
        """Lift the caller's pause. A tenant cannot lift a pause on everyone."""
        queue, tenant = validators.validate_name("queue", queue), self.caller.resolve_tenant(query.tenant_id)
        pause.resume_queue(queue, tenant=tenant)
        return system.get_queue_stats(tenant).get(queue) or system.QueueStats(queue=queue)

    @route("GET api/v1/whoami", AccessLevel.READER)
    def who_am_i(self) -> system.WhoAmIResponse:
        """Say which tenant the caller acts for, and whether it may write."""
        caller = self.caller
        if caller.key:
            name, level = caller.key.name, caller.key.access
        else:
            may_write = authentication.has_write_permission(caller.user)
            name, level = caller.user.get_username(), "read_write" if may_write else "read_only"
        return system.WhoAmIResponse(caller.tenant or "*", caller.tenant is None, level, str(name))

    @route(
        "GET metrics", AccessLevel.READER_KEY, error_statuses=(501,), response_content=("text/plain", (str,))
    )
    def get_metrics(self) -> HttpResponse:
        """Read the Prometheus metrics of the key's tenant, or of all."""
        try:
            return HttpResponse(*prometheus.render(self.caller.tenant))
        except prometheus.MetricsUnavailable as error:
            raise ApiError(501, str(error)) from None


class Probes(FlowqViewSet):
    @route("GET health", AccessLevel.PUBLIC)
    def get_health(self) -> system.HealthStatus:
        """Liveness: the server answers. It does not ask the database."""
        return system.HealthStatus("healthy", datetime.now(UTC), openapi.get_version())

    @route("GET ready", AccessLevel.PUBLIC)
    def get_ready(self) -> system.ReadyStatus:
        """Readiness: the database answers, and has flowq's tables."""
        try:
            database.get_queryset(Job).filter(pk=UUID(int=0)).exists()
        except DatabaseError:
            raise ApiError(
                503, "The database is not answering, or flowq's migrations have not run."
            ) from None
        return system.ReadyStatus("ready")
