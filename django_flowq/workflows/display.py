"""Renders stored step definitions, redacted, and Mermaid diagrams, for Step, Workflow and the API."""

import re
from typing import Any

import msgspec

from django_flowq import json_codec
from django_flowq.db import database
from django_flowq.models import Step, Workflow
from django_flowq.models.step import StepKind, StepStatus
from django_flowq.options import Backoff
from django_flowq.tasks import redaction
from django_flowq.tasks.redaction import Redactor
from django_flowq.workflows import conditions
from django_flowq.workflows.specs import CallSpec, FlowSpec, StepSpec

_FILL_AND_STROKE = {
    StepStatus.PENDING: ("#f1f3f5", "#868e96"),
    StepStatus.RUNNING: ("#d0ebff", "#1971c2"),
    StepStatus.WAITING: ("#fff3bf", "#e67700"),
    StepStatus.COMPLETED: ("#d3f9d8", "#2b8a3e"),
    StepStatus.FAILED: ("#ffe3e3", "#c92a2a"),
    StepStatus.SKIPPED: ("#ffffff", "#adb5bd"),
    StepStatus.CANCELLED: ("#dee2e6", "#495057"),
    StepStatus.ROLLING_BACK: ("#ffe8cc", "#d9480f"),
    StepStatus.ROLLED_BACK: ("#e5dbff", "#6741d9"),
    StepStatus.ROLLBACK_FAILED: ("#ffa8a8", "#7d1a1a"),
}
_BRACKETS = {
    StepKind.TASK: ("[", "]"),
    StepKind.FAN_OUT: ("[/", "/]"),
    StepKind.WAIT: ("([", "])"),
    StepKind.CHILD: ("[[", "]]"),
}
# Everything but letters, digits and safe punctuation. An underscore at a word boundary is Markdown, and
# Mermaid parses any line that contains "direction TB" as a statement.
_MERMAID_SYNTAX = re.compile(r"[^\w .-]|(?<=direction) |\b_+|_+\b|^[.-]|\.(?= )")


def describe_step(stored: dict[str, Any], redactor: Redactor) -> dict[str, Any]:
    return _describe_step_spec(msgspec.convert(stored, StepSpec), redactor)


def _describe_step_spec(spec: StepSpec, redactor: Redactor) -> dict[str, Any]:
    return {
        "name": spec.name,
        "kind": spec.kind,
        "after": list(spec.after),
        "on_failure": spec.on_failure,
        "when": None
        if spec.when is None
        else _redact_condition(conditions.serialize_condition(spec.when), redactor),
        "fan_out": msgspec.to_builtins(spec.fan_out),
        "call": spec.call and _describe_call(spec.call, redactor),
        "rollback": spec.rollback and _describe_call(spec.rollback, redactor),
        "child": spec.child and _describe_flow(spec.child, redactor),
        "payload": spec.payload and redactor.redact_mapping(spec.payload),
        "timeout": spec.timeout,
        "metadata": spec.metadata and redactor.redact_mapping(spec.metadata),
    }


def _redact_condition(described: Any, redactor: Redactor) -> Any:
    """Redact only the compared values, not paths or operators."""
    if isinstance(described, list):
        return [_redact_condition(item, redactor) for item in described]
    if not isinstance(described, dict):
        return described
    return {
        key: redactor.redact_value(item) if key == "value" else _redact_condition(item, redactor)
        for key, item in described.items()
    }


def _describe_flow(spec: FlowSpec, redactor: Redactor) -> dict[str, Any]:
    return {
        "name": spec.name,
        "context": redactor.redact_mapping(spec.context),
        "metadata": spec.metadata and redactor.redact_mapping(spec.metadata),
        "timeout": spec.timeout,
        "steps": [_describe_step_spec(step, redactor) for step in spec.steps],
    }


def _describe_call(spec: CallSpec, redactor: Redactor) -> dict[str, Any]:
    task = spec.task
    sensitive = redaction.get_sensitive_names(task.name, task.sensitive)
    backoff = Backoff.from_stored(task.backoff, task.backoff_delays)
    return {
        "task_name": task.name,
        "payload": redactor.redact_payload(json_codec.decode(spec.payload), sensitive),
        "refs": {name: ref.path for name, ref in spec.refs.items()},
        "item_key": spec.item_key,
        **{name: getattr(task, name) for name in ("queue_name", "priority", "max_attempts", "timeout")},
        "backoff": {name: value for name, value in vars(backoff).items() if value != ()},
    }


def render_mermaid(workflow: Workflow) -> str:
    columns = ("position", "name", "kind", "status", "dependents", "items_total", "items_completed")
    steps = database.get_queryset(Step).filter(workflow_id=workflow.id).values_list(*columns)
    nodes, edges, used_statuses = [], [], set()
    for position, name, kind, status, dependents, total, completed in steps:
        label = _MERMAID_SYNTAX.sub(
            lambda match: "".join(f"#{ord(character)};" for character in match[0]), name
        )
        count = "" if total is None else f" {completed}/{total}"
        opening, closing = _BRACKETS[StepKind(kind)]
        # Nodes are named by position, so that no step's name is ever read as syntax.
        nodes.append(f's{position}{opening}"{label}{count}"{closing}:::{status}')
        edges += [f"s{position} --> s{dependent}" for dependent in dependents]
        used_statuses.add(status)
    styles = [
        f"classDef {status} fill:{fill},stroke:{stroke},color:#212529"
        for status, (fill, stroke) in _FILL_AND_STROKE.items()
        if status in used_statuses
    ]
    return "\n    ".join(["graph TD", *nodes, *edges, *styles])
