"""The /cron routes: create, list, pause, resume and delete schedules."""

from django_flowq.api import pagination, permissions
from django_flowq.api.pagination import ListQuery
from django_flowq.api.schemas import job_config, schedules
from django_flowq.api.viewsets import FlowqViewSet, route
from django_flowq.exceptions import InvalidOption
from django_flowq.models import Schedule
from django_flowq.schedules import save

_FIELDS_BY_OPTION = {"cron": "cron_expr", "every": "every_secs", "jitter": "jitter_secs"}


class Schedules(FlowqViewSet):
    @route("POST api/v1/cron", "add_schedule", status=201, error_statuses=(409,))
    def create_cron(self, body: schedules.CreateCronRequest) -> schedules.CreateCronResponse:
        """Create a schedule."""
        task = permissions.get_exposed_task(body.task_name)
        options = {
            "payload": permissions.prepare_call(self.caller, task, body.payload).arguments,
            "tenant": self.caller.resolve_tenant(body.tenant_id),
            "timezone": body.timezone or "UTC",
            "catch_up": body.catch_up,
            "skip_if_running": body.skip_if_running,
            **{option: getattr(body, field) for option, field in _FIELDS_BY_OPTION.items()},
            **job_config.parse_job_options(body.config, task, body.queue),
        }
        set_options = {option: value for option, value in options.items() if value is not None}
        try:
            return schedules.CreateCronResponse(
                save.save_schedule(body.name, task.name, create_only=True, **set_options).id
            )
        except InvalidOption as error:
            raise InvalidOption(_FIELDS_BY_OPTION.get(error.option, error.option), error.problem) from None

    @route("GET api/v1/cron", "view_schedule")
    def list_crons(self, query: ListQuery) -> schedules.ListCronsResponse:
        """List schedules, newest first."""
        pagination.reject_filters(query, "status", "queue", "replayed")
        page_rows, page = pagination.paginate(
            pagination.filter_rows(self.caller, Schedule, query, name_filters=["task_name"]), query
        )
        return schedules.ListCronsResponse(
            crons=[schedules.serialize_schedule(row) for row in page_rows], **page
        )

    @route("GET api/v1/cron/{id}", "view_schedule")
    def get_cron(self, id: str) -> schedules.CronSchedule:
        """Read a schedule."""
        return schedules.serialize_schedule(self.caller.get_object(Schedule, id))

    @route("DELETE api/v1/cron/{id}", "delete_schedule", status=204, error_statuses=(409,))
    def delete_cron(self, id: str) -> None:
        """Delete a schedule, unless code declares it. Its jobs stay."""
        self.caller.get_object(Schedule, id).delete()

    @route("POST api/v1/cron/{id}/pause", "change_schedule", status=204)
    def pause_cron(self, id: str) -> None:
        """Stop a schedule from firing."""
        self.caller.get_object(Schedule, id).pause()

    @route("POST api/v1/cron/{id}/resume", "change_schedule", status=204)
    def resume_cron(self, id: str) -> None:
        """Let a schedule fire again, from its next occurrence."""
        self.caller.get_object(Schedule, id).resume()
