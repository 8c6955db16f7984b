"""`manage.py runworker`: runs a worker, or Channels' command of the same name if given channel names."""

from typing import Any

from django.core.management import BaseCommand, CommandParser, call_command, load_command_class

from django_flowq.management import worker


class Command(BaseCommand):
    help = "Run jobs, fire schedules, recover lost work and prune old rows."

    def add_arguments(self, parser: CommandParser) -> None:
        worker.add_arguments(parser)
        channels = parser.add_argument_group(
            "Channels", "With channel names, Channels' own runworker runs instead."
        )
        channels.add_argument("channels", nargs="*", help="Channels to listen on.")
        channels.add_argument("--layer", default="default", help="The channel layer's alias.")

    def handle(self, *args: Any, **options: Any) -> None:
        if options["channels"]:
            channels_command = load_command_class("channels", "runworker")
            call_command(
                channels_command, *options["channels"], layer=options["layer"], verbosity=options["verbosity"]
            )
        else:
            worker.run(self, options)
