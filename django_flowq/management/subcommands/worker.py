"""`flowq worker`: the same command as `runworker`, under a name that Channels cannot shadow."""

from django_flowq.management import worker
from django_flowq.management.console import Console
from django_flowq.management.parser import CommandGroup, Options


def register(commands: CommandGroup) -> None:
    worker.add_arguments(commands.add_command("worker", run_worker, json=False))


def run_worker(console: Console, options: Options) -> None:
    """Run a worker. Unlike runworker, this name never conflicts with Channels."""
    worker.run(console.command, options)
