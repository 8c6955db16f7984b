"""Builds the argparse parsers of the `flowq` subcommands. Each subcommand module registers with it."""

from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from django.core.management import CommandParser

from django_flowq.management.console import Console

Options = dict[str, Any]
Handler = Callable[[Console, Options], None]


class _StoreOnceAction(Action):
    """Rejects a repeated option. argparse keeps the last value, so `--queue a --queue b` would ignore a."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, option: Any = None) -> None:
        if option and getattr(namespace, self.dest, self.default) is not self.default:
            raise ArgumentError(self, "it is given twice, and takes only one value.")
        setattr(namespace, self.dest, value)


class _SubcommandParser(CommandParser):
    """Accepts options between positional arguments, as in `enqueue TASK --queue mail user=7`."""

    _has_subcommands = False

    def add_subparsers(self, **kwargs: Any) -> Any:
        self._has_subcommands = True
        return super().add_subparsers(**kwargs)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Intermixed parsing does not support subcommands.
        if self._has_subcommands:
            return super().parse_known_args(args, namespace)
        return self.parse_known_intermixed_args(args, namespace)


class CommandGroup:
    """A set of subcommands, each of which also accepts Django's common options, such as --settings."""

    def __init__(self, parser: ArgumentParser) -> None:
        self._choices = parser.add_subparsers(
            title="commands", metavar="COMMAND", required=True, parser_class=_SubcommandParser
        )

    def add_command(self, name: str, handler: Handler, *, json: bool = True) -> ArgumentParser:
        """Add a subcommand and return its parser. The docstring of `handler` is its help text."""
        parser = self._add_parser(name, handler.__doc__)
        parser.set_defaults(action=handler)
        if json:
            parser.add_argument("--json", action="store_true", default=SUPPRESS, help="Print JSON.")
        return parser

    def add_group(self, name: str, summary: str) -> CommandGroup:
        return CommandGroup(self._add_parser(name, summary))

    def _add_parser(self, name: str, summary: str | None) -> ArgumentParser:
        parser = self._choices.add_parser(name, help=summary, description=summary)
        _add_django_options(parser)
        parser.register("action", None, _StoreOnceAction)
        return parser


def _add_django_options(parser: ArgumentParser) -> None:
    """Repeat the options of `BaseCommand`, without defaults so that a value before the subcommand is kept."""
    hidden: dict[str, Any] = {"default": SUPPRESS, "help": SUPPRESS}
    parser.add_argument("-v", "--verbosity", type=int, choices=range(4), **hidden)
    for option in ("--settings", "--pythonpath"):
        parser.add_argument(option, **hidden)
    for flag in ("--traceback", "--no-color", "--force-color", "--skip-checks"):
        parser.add_argument(flag, action="store_true", **hidden)


def add_yes_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--yes", "-y", "--noinput", "--no-input", action="store_true", help="Do not ask for confirmation."
    )
