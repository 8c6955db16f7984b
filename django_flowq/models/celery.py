"""What `integrations.celery` stores besides jobs. Times are Unix timestamps. Nothing here imports Celery."""

from django.db import models


class CeleryResult(models.Model):
    """The state of a Celery task or group, encoded by Celery's result serializer."""

    key = models.TextField(primary_key=True)
    value = models.BinaryField()
    # Celery never overwrites a success.
    is_success = models.BooleanField()
    expires_at = models.FloatField(null=True)

    class Meta:
        db_table = "flowq_celery_result"
        default_permissions = ()

    def __str__(self) -> str:
        return self.key


class CeleryChord(models.Model):
    """Counts the finished parts of a chord's header. Its row lock lets one transaction complete the chord."""

    group_id = models.TextField(primary_key=True)
    # NULL until the producer has counted the header.
    size = models.IntegerField(null=True)
    added_count = models.IntegerField(default=0)
    finished_count = models.IntegerField(default=0)
    is_complete = models.BooleanField(default=False)
    # The arguments and options of the job that will join the parts.
    join_options = models.JSONField(null=True)
    updated_at = models.FloatField()

    class Meta:
        db_table = "flowq_celery_chord"
        default_permissions = ()

    def __str__(self) -> str:
        return self.group_id


class CeleryChordPart(models.Model):
    """The outcome of one task of a chord's header, which is kept even if the task ignores its result."""

    pk = models.CompositePrimaryKey("group_id", "task_id")
    group_id = models.TextField()
    task_id = models.TextField()
    group_index = models.IntegerField(null=True)
    value = models.BinaryField()

    class Meta:
        db_table = "flowq_celery_chord_part"
        default_permissions = ()

    def __str__(self) -> str:
        return self.task_id


class CeleryRevocation(models.Model):
    """Revokes messages that are prefetched or not published yet, by task id or by a stamped header."""

    # NULL if `value` is a task id.
    header = models.TextField(null=True)
    value = models.JSONField()
    expires_at = models.FloatField()

    class Meta:
        db_table = "flowq_celery_revocation"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.value)
