"""The models: fields, indexes and public methods. Each method delegates to its service in a higher layer."""

from django_flowq.models.api_key import ApiKey
from django_flowq.models.attempt import Attempt, Checkpoint
from django_flowq.models.celery import CeleryChord, CeleryChordPart, CeleryResult, CeleryRevocation
from django_flowq.models.dead_letter import DeadLetter
from django_flowq.models.digest_secret import DigestSecret
from django_flowq.models.durable import ChildLink, Message, ResumeRequest, Suspension
from django_flowq.models.erased_tenant import ErasedTenant
from django_flowq.models.job import CancelRequest, Job
from django_flowq.models.limits import (
    BreakerState,
    DepthChange,
    LimitOverride,
    Pause,
    RateWindow,
    StoppedKey,
    Timer,
)
from django_flowq.models.metrics import LifetimeCounter, MinuteCounter, Overview
from django_flowq.models.schedule import Schedule
from django_flowq.models.step import DeferredOutcome, Step
from django_flowq.models.tenant_weight import TenantWeight
from django_flowq.models.worker_process import WorkerProcess
from django_flowq.models.workflow import Workflow

__all__ = [
    "ApiKey",
    "Attempt",
    "BreakerState",
    "CancelRequest",
    "CeleryChord",
    "CeleryChordPart",
    "CeleryResult",
    "CeleryRevocation",
    "Checkpoint",
    "ChildLink",
    "DeadLetter",
    "DeferredOutcome",
    "DepthChange",
    "DigestSecret",
    "ErasedTenant",
    "Job",
    "LifetimeCounter",
    "LimitOverride",
    "Message",
    "MinuteCounter",
    "Overview",
    "Pause",
    "RateWindow",
    "ResumeRequest",
    "Schedule",
    "Step",
    "StoppedKey",
    "Suspension",
    "TenantWeight",
    "Timer",
    "WorkerProcess",
    "Workflow",
]
