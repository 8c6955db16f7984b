"""The /dlq routes: list, summarize, replay and purge dead letters."""

from django.db.models import QuerySet

from django_flowq.api import pagination, permissions
from django_flowq.api.errors import ApiError
from django_flowq.api.pagination import ListQuery
from django_flowq.api.schemas import dead_letters
from django_flowq.api.schemas.common import Selection
from django_flowq.api.viewsets import FlowqViewSet, route
from django_flowq.db import database, querysets
from django_flowq.jobs import redaction, replay
from django_flowq.models import DeadLetter, Job
from django_flowq.monitoring import dead_letter_summary
from django_flowq.monitoring.dead_letter_summary import Summary

_NOT_REPLAYED_MESSAGE = "Its workflow cannot be retried now, or it was replayed or purged meanwhile."


class DeadLetters(FlowqViewSet):
    @route("GET api/v1/dlq", "view_deadletter")
    def list_dead_letters(self, query: ListQuery) -> dead_letters.ListDeadLettersResponse:
        """List dead letters, newest first."""
        pagination.reject_filters(query, "status")
        page_rows, page = pagination.paginate(self._filter_dead_letters(query, query.replayed), query)
        return dead_letters.ListDeadLettersResponse(
            dead_letters=dead_letters.serialize_dead_letters(page_rows), **page
        )

    @route("GET api/v1/dlq/summary", "view_deadletter")
    def summarize_dead_letters(self, query: dead_letters.SummaryQuery) -> Summary:
        """Count the open dead letters by queue, task and hour, and find the commonest errors."""
        return dead_letters.serialize_summary(
            dead_letter_summary.summarize_dead_letters(self._filter_dead_letters(query, query.replayed))
        )

    @route("POST api/v1/dlq/replay", "replay_deadletter")
    def replay_dead_letters(
        self, body: dead_letters.ReplayDeadLettersRequest
    ) -> dead_letters.ReplayDeadLettersResponse:
        """Replay matching dead letters that were not replayed before, oldest first."""
        failed_job_ids = dict(self._select_oldest(body, replayed=False).values_list("id", "job_id"))
        new_job_ids = {}
        for page in replay.replay_dead_letters(
            database.get_queryset(DeadLetter).filter(querysets.InArray("id", failed_job_ids))
        ):
            new_job_ids.update(page)
        results = [
            dead_letters.ReplayedDeadLetter(
                dead_letter_id, new_job_ids[dead_letter_id] or failed_job_id, None
            )
            if dead_letter_id in new_job_ids
            else dead_letters.ReplayedDeadLetter(dead_letter_id, None, _NOT_REPLAYED_MESSAGE)
            for dead_letter_id, failed_job_id in failed_job_ids.items()
        ]
        return dead_letters.ReplayDeadLettersResponse(
            sum(dead_letter_id in new_job_ids for dead_letter_id in failed_job_ids), results
        )

    @route("POST api/v1/dlq/purge", "purge_deadletter")
    def purge_dead_letters(
        self, body: dead_letters.PurgeDeadLettersRequest
    ) -> dead_letters.PurgeDeadLettersResponse:
        """Delete matching dead letters, oldest first. It cannot be undone."""
        if body == dead_letters.PurgeDeadLettersRequest(limit=body.limit, all=body.all) and not body.all:
            raise ApiError(400, 'all: give a filter, or "all": true to purge whatever there is.')
        return dead_letters.PurgeDeadLettersResponse(
            sum(replay.purge_dead_letters(self._select_oldest(body, body.replayed)))
        )

    @route("GET api/v1/dlq/{id}", "view_deadletter")
    def get_dead_letter(self, id: str) -> dead_letters.DeadLetter:
        """Read a dead letter."""
        return dead_letters.serialize_dead_letters([self.caller.get_object(DeadLetter, id)])[0]

    @route("POST api/v1/dlq/{id}/replay", "replay_deadletter", status=201, error_statuses=(409,))
    def replay_dead_letter(
        self, id: str, body: dead_letters.ReplayDeadLetterRequest
    ) -> dead_letters.ReplayDeadLetterResponse:
        """Make a fresh job of a dead letter, once. For a step, this retries its workflow."""
        dead_letter = self.caller.get_object(DeadLetter, id)
        payload = None
        if body.payload is not None:
            payload = replay.merge_corrections(
                database.get_queryset(Job).get(id=dead_letter.job_id), body.payload
            )
            # The caller chooses arguments, so the task's `expose` applies as it does to an enqueue.
            try:
                permissions.prepare_call(
                    self.caller, permissions.get_exposed_task(dead_letter.task_name), payload
                )
            except ApiError as api_error:
                message = redaction.load_redactor(dead_letter).redact_text(str(api_error))
                raise ApiError(api_error.status, message) from None
        job = replay.replay_dead_letter(dead_letter, payload, body.checkpoints)
        return dead_letters.ReplayDeadLetterResponse(job.id if job else dead_letter.job_id)

    def _filter_dead_letters(self, selection: Selection, replayed: bool | None) -> QuerySet[DeadLetter]:
        rows = pagination.filter_rows(self.caller, DeadLetter, selection)
        return rows if replayed is None else rows.filter(replayed_at__isnull=not replayed)

    def _select_oldest(
        self, body: dead_letters.ReplayDeadLettersRequest, replayed: bool | None
    ) -> QuerySet[DeadLetter]:
        rows = self._filter_dead_letters(body, replayed)
        if body.pattern is not None:
            rows = rows.filter(pattern=body.pattern)
        return rows.order_by("id")[: body.limit or 100]
