"""`flowq limits`: list the named limits, and override their numbers."""

from typing import Any

from django_flowq.db import database
from django_flowq.limits import overrides
from django_flowq.management.console import Console, get_attributes
from django_flowq.management.parser import CommandGroup, Options
from django_flowq.models import LimitOverride


def register(commands: CommandGroup) -> None:
    group = commands.add_group("limits", "List named limits, and override their numbers.")
    group.add_command("list", run_list)
    for name, handler in (("set", run_set), ("reset", run_reset)):
        parser = group.add_command(name, handler)
        parser.add_argument("name", metavar="NAME")
        parser.add_argument("--key", help="Only this key, such as a tenant.")
        parser.add_argument("--kind", choices=overrides.NUMBER_FIELDS, help="If several kinds have the name.")
        for field, number_type in overrides.NUMBER_TYPES.items() if handler is run_set else ():
            parser.add_argument(
                f"--{field.replace('_', '-')}",
                type=number_type,
                metavar="N" if number_type is int else "SECONDS",
            )


def run_list(console: Console, options: Options) -> None:
    """Show the named limits that the code declares, and their overrides."""
    declared: list[dict[str, Any]] = [
        {"name": bound.name, "kind": bound.option, "numbers": overrides.get_numbers(bound)}
        for bound, _ in overrides.get_named_limits()
    ]
    stored = list(database.get_queryset(LimitOverride).order_by("name", "kind", "key"))
    console.print_json({"limits": declared, "overrides": [_serialize_override(row) for row in stored]})
    console.print_table(
        ["limit", "kind", "declared"],
        ([limit["name"], limit["kind"], overrides.format_numbers(limit["numbers"])] for limit in declared),
        empty="No task has a named limit.",
    )
    console.print_line()
    console.print_table(
        ["limit", "kind", "key", "override"],
        ([row.name, row.kind, row.key or "(all)", overrides.format_numbers(row.numbers)] for row in stored),
        empty="No limit has an override.",
    )


def run_set(console: Console, options: Options) -> None:
    """Override a named limit's numbers, for all keys or for one."""
    numbers = {field: options[field] for field in overrides.NUMBER_TYPES if options[field] is not None}
    override = overrides.override_limit(options["name"], key=options["key"], kind=options["kind"], **numbers)
    console.print_json(_serialize_override(override))
    console.print_line(f"Set the {override} to {overrides.format_numbers(override.numbers)}.")


def run_reset(console: Console, options: Options) -> None:
    """Remove an override."""
    changed = overrides.reset_limit(options["name"], key=options["key"], kind=options["kind"])
    console.print_json({"name": options["name"], "key": options["key"], "changed": changed})
    console.print_line("Removed the override." if changed else "There was no such override.")


def _serialize_override(override: LimitOverride) -> dict[str, Any]:
    return get_attributes(override, "name", "kind", "key", "numbers")
