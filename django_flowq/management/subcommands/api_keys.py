"""`flowq createkey`: create a key for the HTTP API."""

from django_flowq import api_keys
from django_flowq.management.console import Console
from django_flowq.management.parser import CommandGroup, Options


def register(commands: CommandGroup) -> None:
    parser = commands.add_command("createkey", run_createkey, json=False)
    parser.add_argument("name", metavar="NAME", help="Who or what the key is for.")
    scope = parser.add_mutually_exclusive_group(required=True)
    scope.add_argument("--tenant", help="Restrict the key to this tenant's rows.")
    scope.add_argument("--all-tenants", action="store_true", help="For an operator or a shared worker.")
    parser.add_argument("--access", default="read_write", help="read_write (default), read_only or worker.")


def run_createkey(console: Console, options: Options) -> None:
    """Create a key for the HTTP API and print its token, which cannot be shown again."""
    access = "_".join(options["access"].replace("-", " ").split())
    _, token = api_keys.create_key(
        options["name"], tenant=options["tenant"], all_tenants=options["all_tenants"], access=access
    )
    console.print_line(token)
