"""`flowq tasks`: list the registered tasks."""

import inspect
from typing import Any

from django_flowq.management.console import Console, format_duration, get_attributes
from django_flowq.management.parser import CommandGroup, Options
from django_flowq.tasks import registry
from django_flowq.tasks.task import Task


def register(commands: CommandGroup) -> None:
    commands.add_command("tasks", run_tasks)


def run_tasks(console: Console, options: Options) -> None:
    """List the tasks that this project declares."""
    descriptions = [_serialize_task(task) for _, task in sorted(registry.tasks.items())]
    console.print_json(descriptions)
    console.print_table(
        ["task", "queue", "priority", "attempts", "timeout", "traits", "arguments"],
        map(_build_task_row, descriptions),
        empty="No tasks. Decorate a function with @task in an installed app's tasks.py.",
    )


def _serialize_task(task: Task[Any, Any]) -> dict[str, Any]:
    definition, arguments = task.definition, task.definition.arguments
    return {
        "name": task.name,
        "summary": "" if definition.remote else (inspect.getdoc(task.func) or "").partition("\n")[0],
        **{name: task.options[name] for name in ("queue_name", "priority", "max_attempts", "timeout")},
        **get_attributes(definition, "atomic", "at_most_once", "remote"),
        "async": definition.is_async,
        "exposed": bool(definition.expose),
        "scheduled": bool(definition.schedule),
        # Omit default values, because that of a sensitive argument could be a secret.
        "arguments": [
            {"name": name, "required": name in arguments.required, "sensitive": name in definition.sensitive}
            for name in arguments.parameters
        ],
    }


def _build_task_row(task: dict[str, Any]) -> list[Any]:
    names = [
        argument["name"] if argument["required"] else f"[{argument['name']}]"
        for argument in task["arguments"]
    ]
    return [
        *(task[name] for name in ("name", "queue_name", "priority", "max_attempts")),
        format_duration(task["timeout"]),
        ", ".join(name for name, value in task.items() if value is True),
        " ".join(names),
    ]
