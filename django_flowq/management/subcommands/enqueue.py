"""`flowq enqueue`: enqueue one job, or one for each payload in a file."""

from collections.abc import Iterator
from typing import Any

from django_flowq.db import database
from django_flowq.exceptions import InvalidOption, InvalidPayload, UnknownTask
from django_flowq.jobs import enqueue
from django_flowq.jobs.enqueue import enqueue_many
from django_flowq.management import arguments, payloads, time_parser
from django_flowq.management.console import Console, ExitCode, format_count
from django_flowq.management.parser import CommandGroup, Options
from django_flowq.management.subcommands import jobs
from django_flowq.models import Job
from django_flowq.tasks import redaction, registry
from django_flowq.tasks.task import Call, Task


def register(commands: CommandGroup) -> None:
    parser = commands.add_command("enqueue", run_enqueue)
    add = parser.add_argument
    add("task", metavar="TASK")
    add("pairs", nargs="*", metavar="NAME=VALUE", help="An argument. The value is JSON, or else text.")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--payload", metavar="JSON", help="The arguments as one JSON object.")
    source.add_argument(
        "--file", metavar="PATH", help="A job for each JSON object there. - is standard input."
    )
    add("--queue", dest="queue_name", metavar="QUEUE")
    add("--priority", type=int, metavar="N", help="Higher runs first.")
    add("--max-attempts", type=int, metavar="N")
    add("--timeout", metavar="DURATION", help="The time limit of one run.")
    add("--run-after", metavar="WHEN", help="A time, or a delay such as 10m.")
    add("--start-by", metavar="WHEN", help="Fail the job if it has not started by then.")
    add("--idempotency-key", metavar="KEY")
    add("--tenant")
    add("--wait", nargs="?", const="", metavar="DURATION", help="Wait for the job to end, at most this long.")


def run_enqueue(console: Console, options: Options) -> None:
    """Enqueue a job and print its id, or one job for each payload in a file."""
    task = _resolve_task(options["task"]).using(**_parse_job_options(options))
    shared_arguments = payloads.parse_pairs(options["pairs"], task.definition.arguments)
    if options["file"] is not None:
        _enqueue_file(console, task, shared_arguments, options)
        return
    wait_timeout = time_parser.parse_duration("--wait", options["wait"]) if options["wait"] else None
    if options["payload"] is None:
        calls = [_prepare_call(task, shared_arguments)]
    elif len(calls := list(_prepare_calls(task, shared_arguments, "--payload", options["payload"]))) != 1:
        raise InvalidOption("--payload", "expected one JSON object. For several, use --file.")
    job = enqueue.enqueue(calls[0])
    if job.is_duplicate:
        console.command.stderr.write("No new job was made, because this one stands for it.", str)
    if options["wait"] is None:
        console.print_json({"id": job.id, "status": job.status, "is_duplicate": job.is_duplicate})
        console.print_line(str(job.id))
        return
    try:
        job.wait(wait_timeout)
    finally:
        job.refresh_from_db(using=database.get_alias())
        jobs.show_job(console, job)
    if job.status != Job.Status.COMPLETED:
        raise ExitCode.FAILURE.error(f"Job {job.id} ended as {job.status}.")


def _enqueue_file(
    console: Console, task: Task[Any, Any], shared_arguments: dict[str, Any], options: Options
) -> None:
    for option in ("wait", "idempotency_key"):
        if options[option] is not None:
            raise InvalidOption(f"--{option.replace('_', '-')}", "it is for one job, so not for --file.")
    text = arguments.read_text("--file", options["file"])
    if not (job_ids := enqueue_many(_prepare_calls(task, shared_arguments, "--file", text))):
        raise InvalidOption("--file", "it holds no payload, so nothing was enqueued.")
    console.print_json({"ids": job_ids})
    console.print_line("\n".join(map(str, job_ids)))
    console.command.stderr.write(f"Enqueued {format_count(len(job_ids), 'job')}.", str)


def _prepare_calls(
    task: Task[Any, Any], shared_arguments: dict[str, Any], option: str, text: str
) -> Iterator[Call]:
    for location, payload in payloads.parse_json_payloads(option, text):
        try:
            yield _prepare_call(task, payload | shared_arguments if isinstance(payload, dict) else payload)
        except InvalidPayload as error:
            raise InvalidOption(option, f"{location}: {error} Nothing was enqueued.") from None


def _prepare_call(task: Task[Any, Any], payload: Any) -> Call:
    call = task.prepare_json(payload)
    for name in task.definition.sensitive:
        if payload.get(name) == redaction.HIDDEN:
            raise InvalidPayload(f"{task.name}: argument {name!r} is masked. Give its real value.")
    return call


def _resolve_task(name: str) -> Task[Any, Any]:
    try:
        return registry.get_task(name)
    except UnknownTask:
        return registry.get_task(arguments.resolve_name("task", name, registry.tasks))


def _parse_job_options(options: Options) -> Any:
    verbatim_options = ("queue_name", "priority", "max_attempts", "idempotency_key")
    job_options = {name: options[name] for name in verbatim_options if options[name] is not None}
    if "queue_name" in job_options:
        job_options["queue_name"] = arguments.resolve_queue_or_new(job_options["queue_name"])
    if options["tenant"] is not None:
        job_options["tenant"] = arguments.parse_tenant(options["tenant"])
    if options["timeout"] is not None:
        job_options["timeout"] = time_parser.parse_duration("--timeout", options["timeout"])
    for name in ("run_after", "start_by"):
        if options[name] is not None:
            job_options[name] = time_parser.parse_timestamp(
                f"--{name.replace('_', '-')}", options[name], is_future=True
            )
    return job_options
