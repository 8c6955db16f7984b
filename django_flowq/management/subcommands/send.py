"""`flowq send`, which sends a message to a job."""

from typing import Any

from django_flowq import json_codec, tenancy
from django_flowq.db import database
from django_flowq.exceptions import InvalidOption
from django_flowq.management import arguments
from django_flowq.management.console import Console, ExitCode
from django_flowq.management.parser import CommandGroup, Options
from django_flowq.models import Job
from django_flowq.values import lossless_json


def register(commands: CommandGroup) -> None:
    parser = commands.add_command("send", run_send)
    parser.add_argument("id", metavar="ID", help="A job.")
    parser.add_argument("topic", metavar="TOPIC")
    parser.add_argument(
        "value", metavar="VALUE", nargs="?", default="null", help="JSON. - reads standard input."
    )
    parser.add_argument("--idempotency-key", help="A repeated key sends nothing.")
    parser.add_argument("--tenant", help="Refuse unless the job is this tenant's.")


def run_send(console: Console, options: Options) -> None:
    """Send a message to a job, which takes it with wait_for_message."""
    job_id = arguments.parse_uuid(options["id"])
    if job_id is None:
        raise InvalidOption("ID", f"expected the UUID of a job, got {options['id']!r:.80}.")
    value = _parse_value(options["value"])
    jobs = tenancy.filter_by_tenant(database.get_queryset(Job), options["tenant"])
    if not (job := jobs.filter(id=job_id).first()):
        scope = "" if options["tenant"] is None else f" of the tenant {options['tenant']!r}"
        raise ExitCode.NOT_FOUND.error(f"There is no job {job_id}{scope}.")
    is_new = job.send_message(options["topic"], value, idempotency_key=options["idempotency_key"])
    console.print_json({"delivered": is_new})
    console.print_line(
        "Sent the message." if is_new else "The idempotency key was used before. Nothing was sent."
    )


def _parse_value(text: str) -> Any:
    """Accept only JSON, because a mistyped `False` would otherwise be sent as a true string."""
    try:
        return lossless_json.DECODER.decode(arguments.read_text("VALUE", text) if text == "-" else text)
    except InvalidOption:
        raise
    except json_codec.ERRORS as error:
        raise InvalidOption("VALUE", f"""expected JSON, such as true or '"gold"': {error}.""") from None
