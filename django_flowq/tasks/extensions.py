"""The points at which an integration with another task framework joins the worker and the test helpers.

`apps` installs an extension only in a project that uses its framework.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from django_flowq.worker.options import Options


class Extension:
    """Every method does nothing unless it is overridden."""

    def load(self) -> None:
        """Register the framework's tasks and schedules. It is called after the apps load, repeatedly."""

    def configure_worker(self, options: dict[str, Any]) -> None:
        """Add defaults to the validated `options` that a `Worker` was given, or raise InvalidOption."""

    def start_process(self, options: Options) -> None:
        """Called on the main thread of each worker process, before it claims a job."""

    def stop_process(self) -> None:
        """Called in each worker process after its last outcome is recorded."""

    def maintain(self) -> bool:
        """Called in each round of the supervisor's maintenance. Return whether it enqueued a job."""
        return False


installed: list[Extension] = []


def load_extensions() -> list[Extension]:
    """Return the installed extensions, with their tasks registered."""
    for extension in installed:
        extension.load()
    return installed
