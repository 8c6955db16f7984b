from django.contrib.auth.models import AbstractUser
from django.contrib.contenttypes.fields import GenericForeignKey
from django.contrib.contenttypes.models import ContentType
from django.db import models


class Person(AbstractUser):
    """A custom user model, so that nothing can assume Django's own."""


class Entry(models.Model):
    """A row that handlers write, to show what ran."""

    label = models.TextField()
    data = models.JSONField(null=True)

    def __str__(self):
        return self.label


class Receipt(models.Model):
    """A project's row that points at ours."""

    job = models.ForeignKey("django_flowq.Job", models.CASCADE, null=True, related_name="+")
    guarded_job = models.ForeignKey("django_flowq.Job", models.PROTECT, null=True, related_name="+")
    workflow = models.ForeignKey("django_flowq.Workflow", models.CASCADE, null=True, related_name="+")

    def __str__(self):
        return str(self.job_id)


class Comment(models.Model):
    """A project's row with a generic foreign key for each common type of object id."""

    content_type = models.ForeignKey(ContentType, models.CASCADE)
    text_id = models.TextField(null=True)
    uuid_id = models.UUIDField(null=True)
    integer_id = models.PositiveIntegerField(null=True)
    by_text = GenericForeignKey(fk_field="text_id")
    by_uuid = GenericForeignKey(fk_field="uuid_id")
    by_integer = GenericForeignKey(fk_field="integer_id")

    def __str__(self):
        return str(self.content_type)
