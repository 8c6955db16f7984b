"""`flowq doctor`: prints the findings of `health_checks`."""

from textwrap import indent

from django_flowq.management import health_checks, time_parser
from django_flowq.management.console import Console, ExitCode, format_cell, format_count
from django_flowq.management.parser import CommandGroup, Options

_STYLES = {"ok": "SUCCESS", "warning": "WARNING", "problem": "ERROR"}


def register(commands: CommandGroup) -> None:
    parser = commands.add_command("doctor", run_doctor)
    parser.add_argument(
        "--patience", default="5m", metavar="DURATION", help="How long a job or snapshot may wait (5m)."
    )
    parser.add_argument("--strict", action="store_true", help="Fail on warnings too.")


def run_doctor(console: Console, options: Options) -> None:
    """Diagnose what blocks or slows jobs, and suggest remedies."""
    findings = health_checks.run_checks(time_parser.parse_duration("--patience", options["patience"]))
    console.print_json(findings)
    for finding in findings:
        console.print_line(
            f"{finding.level:<8} {finding.check}: {format_cell(finding.message)}", _STYLES[finding.level]
        )
        if finding.advice:
            console.print_line(indent(format_cell(finding.advice), " " * 9))
    failing = ("problem", "warning") if options["strict"] else ("problem",)
    if count := sum(finding.level in failing for finding in findings):
        raise ExitCode.FAILURE.error(f"Found {format_count(count, 'thing')} to fix.")
