"""The options of `Worker` and `manage.py runworker`, with their defaults and validation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypedDict

from django_flowq import validators
from django_flowq.exceptions import InvalidOption
from django_flowq.models.worker_process import is_queue_served
from django_flowq.tasks import extensions


class WorkerOptions(TypedDict, total=False):
    """The keyword arguments of `Worker`, which are the flags of `manage.py runworker`."""

    queues: Collection[str]
    exclude_queues: Collection[str]
    processes: int
    concurrency: int
    async_concurrency: int
    burst: bool
    grace: float | timedelta
    max_jobs: int | None
    max_memory: int | None
    verbose: bool


_VALIDATORS: Mapping[str, validators.Validator] = {
    "queues": validators.validate_names,
    "exclude_queues": validators.validate_names,
    "processes": lambda option, value: validators.validate_integer(option, value, 1, 256),
    "concurrency": lambda option, value: validators.validate_integer(option, value, 1, 2_000),
    "async_concurrency": lambda option, value: validators.validate_integer(option, value, 1, 10_000),
    "burst": validators.validate_boolean,
    "grace": validators.validate_seconds,
    "max_jobs": validators.allow_none(validators.validate_count),
    "max_memory": validators.allow_none(validators.validate_count),
    "verbose": validators.validate_boolean,
}


@dataclass(frozen=True)
class Options:
    """Validated options. The supervisor sends them to each worker process."""

    queues: tuple[str, ...] = ()
    exclude_queues: tuple[str, ...] = ()
    processes: int = 1
    concurrency: int = 8
    async_concurrency: int = 100
    burst: bool = False
    grace: float = 25.0
    max_jobs: int | None = None
    max_memory: int | None = None
    verbose: bool = False
    # Set by the supervisor for a process that runs only isolated jobs, one at a time.
    is_isolated: bool = False

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Options:
        validated = validators.validate_options(values, _VALIDATORS)
        for extension in extensions.load_extensions():
            extension.configure_worker(validated)
        options = cls(**validated)
        if options.queues and not any(map(options.serves_queue, options.queues)):
            raise InvalidOption(
                "exclude_queues", "it excludes every name in queues, which leaves no queue to serve."
            )
        return options

    def serves_queue(self, queue_name: str) -> bool:
        return is_queue_served(queue_name, self.queues, self.exclude_queues)

    def get_poll_interval(self, configured_interval: float) -> float:
        """Return the poll interval. It is shorter in burst mode, which exits after an empty poll."""
        return min(configured_interval, 0.05) if self.burst else configured_interval
