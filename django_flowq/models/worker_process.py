"""Worker process leases. `jobs.leases` renews and recovers them."""

from collections.abc import Collection

from django.db import models

from django_flowq.models.fields import InstantField, JSONTextField


class Stall(models.IntegerChoices):
    """The operation that a worker process is failing at. If there are several, it reports the highest."""

    CONNECTING = 1, "open a database connection for a handler"
    CLAIMING = 2, "claim jobs"
    RECORDING = 3, "record outcomes"


class WorkerProcess(models.Model):
    """The lease of one worker process. It covers every job whose `holder` is this row's id."""

    id = models.BigIntegerField(primary_key=True)
    name = models.TextField(help_text="The host and the process id.")
    queues = JSONTextField(default=list, blank=True, help_text="Empty means every queue.")
    exclude_queues = JSONTextField(default=list, blank=True)
    concurrency = models.IntegerField()
    async_concurrency = models.IntegerField()
    started_at = InstantField()
    # Read it through `jobs.leases`: on SQLite, renewals do not write to the database.
    expires_at = InstantField()
    stall = models.SmallIntegerField(choices=Stall, null=True, blank=True)
    # NULL for a 0.1.2 process. No suspended job resumes while one serves its queue.
    supports_durable = models.BooleanField(null=True, blank=True)

    class Meta:
        db_table = "flowq_worker_process"
        verbose_name_plural = "worker processes"
        default_permissions = ("view",)

    def __str__(self) -> str:
        return self.name

    def serves_queue(self, queue_name: str) -> bool:
        return is_queue_served(queue_name, self.queues, self.exclude_queues)


def is_queue_served(queue_name: str, queues: Collection[str], excluded: Collection[str]) -> bool:
    return (not queues or queue_name in queues) and queue_name not in excluded
