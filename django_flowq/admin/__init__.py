"""The admin pages, which Django's autodiscovery registers. For a custom AdminSite, call `register(site)`."""

from django.contrib import admin

from django_flowq import models
from django_flowq.admin.api_keys import ApiKeyAdmin
from django_flowq.admin.dead_letters import DeadLetterAdmin
from django_flowq.admin.jobs import JobAdmin
from django_flowq.admin.limit_overrides import LimitOverrideAdmin
from django_flowq.admin.overview import OverviewAdmin
from django_flowq.admin.schedules import ScheduleAdmin
from django_flowq.admin.workflows import WorkflowAdmin

__all__ = [
    "ApiKeyAdmin",
    "DeadLetterAdmin",
    "JobAdmin",
    "LimitOverrideAdmin",
    "OverviewAdmin",
    "ScheduleAdmin",
    "WorkflowAdmin",
    "register",
]


def register(site: admin.AdminSite) -> None:
    """Register every model admin with `site`. The pages link to each other, so all are required."""
    site.register(models.Overview, OverviewAdmin)
    site.register(models.Job, JobAdmin)
    site.register(models.DeadLetter, DeadLetterAdmin)
    site.register(models.Workflow, WorkflowAdmin)
    site.register(models.Schedule, ScheduleAdmin)
    site.register(models.LimitOverride, LimitOverrideAdmin)
    site.register(models.ApiKey, ApiKeyAdmin)


register(admin.site)
