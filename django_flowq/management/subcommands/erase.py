"""`flowq erase` and `flowq erase-tenant`: cancel work and delete every stored trace of it."""

from argparse import ArgumentParser
from collections.abc import Iterable
from uuid import UUID

from django_flowq.db import database, querysets
from django_flowq.erasure import erase
from django_flowq.management import arguments, time_parser
from django_flowq.management.console import Console, ExitCode, format_count
from django_flowq.management.parser import CommandGroup, Options, add_yes_option
from django_flowq.models import Job
from django_flowq.models.job import ERASURE_TIMEOUT_SECONDS


def register(commands: CommandGroup) -> None:
    parser = commands.add_command("erase", run_erase)
    parser.add_argument("ids", nargs="*", metavar="ID", help='Job ids, or "-" to read them from stdin.')
    arguments.add_filters(parser)
    _add_shared_options(parser)
    parser = commands.add_command("erase-tenant", run_erase_tenant)
    parser.add_argument("tenant", metavar="TENANT")
    _add_shared_options(parser)


def _add_shared_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        metavar="DURATION",
        default=f"{ERASURE_TIMEOUT_SECONDS:g}s",
        help="How long to wait for running jobs to stop.",
    )
    add_yes_option(parser)


def run_erase(console: Console, options: Options) -> None:
    """Cancel and delete jobs, with their workflows, replays and dead letters."""
    if any(options[name] is not None for name in arguments.FILTERS) == bool(options["ids"]):
        raise ExitCode.BAD_INPUT.error("Give either ids, or a filter such as --queue or --task.")
    timeout = time_parser.parse_duration("--timeout", options["timeout"])
    jobs = arguments.apply_filters(database.get_queryset(Job), options)
    if options["ids"]:
        job_ids = arguments.parse_ids(options["ids"])
        jobs = jobs.filter(querysets.InArray("id", [key for key in job_ids if isinstance(key, UUID)]))
        if missing_ids := set(job_ids).difference(jobs.values_list("id", flat=True)):
            raise ExitCode.NOT_FOUND.error(f"There is no job {missing_ids.pop()}. Nothing was erased.")
    if total := jobs.count():
        console.confirm(f"erase {format_count(total, 'job')}, and any workflow of theirs", options["yes"])
    _report_erasure(console, erase.erase_jobs_in_pages(jobs, timeout))


def run_erase_tenant(console: Console, options: Options) -> None:
    """Cancel and delete a tenant's jobs, workflows, schedules, API keys, pauses and counters."""
    tenant = options["tenant"].strip()
    timeout = time_parser.parse_duration("--timeout", options["timeout"])
    console.confirm(f"erase all work, schedules and API keys of the tenant {tenant!r}", options["yes"])
    _report_erasure(console, erase.erase_tenant_in_pages(tenant, timeout))


def _report_erasure(console: Console, page_counts: Iterable[int]) -> None:
    erased_count = console.track_progress("Erased", page_counts)
    console.print_json({"erased": erased_count})
    console.print_line(f"Erased {format_count(erased_count, 'job')}.")
