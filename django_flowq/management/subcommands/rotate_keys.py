"""`flowq rotate-keys`: re-encrypt stored values with the first encryption key."""

from django.core.exceptions import ImproperlyConfigured

from django_flowq.key_rotation import KeyRotation
from django_flowq.management.console import Console, ExitCode, format_count
from django_flowq.management.parser import CommandGroup, Options


def register(commands: CommandGroup) -> None:
    commands.add_command("rotate-keys", run_rotate_keys)


def run_rotate_keys(console: Console, options: Options) -> None:
    """Re-encrypt stored values with the first of ENCRYPTION_KEYS. Safe to interrupt and beside workers."""
    try:
        rotation = KeyRotation()
    except ImproperlyConfigured as error:
        raise ExitCode.BAD_INPUT.error(str(error)) from None
    rotated_count = console.track_progress(
        "Re-encrypted", rotation.rotate_rows(), rotation.count_stale_rows()
    )
    remaining_count = rotation.count_stale_rows()
    console.print_json({"rotated": rotated_count, "remaining": remaining_count})
    console.print_line(f"Re-encrypted {format_count(rotated_count, 'row')}.")
    if remaining_count:
        cause = " ".join(rotation.problems) or "They are locked, or a process still encrypts with an old key."
        raise ExitCode.FAILURE.error(
            f"Keep the old keys: {format_count(remaining_count, 'row')} could not be re-encrypted. {cause}"
        )
    console.print_line("No stored value needs an old key.")
