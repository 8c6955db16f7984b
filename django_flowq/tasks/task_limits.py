"""TaskLimits: a task's concurrency limits, rate limits and breakers, with TASK_DEFAULTS applied.

`TaskDefinition.limits` creates it. The `limits` package reads it to build and to parse limit keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from django_flowq.tasks import key_digest
from django_flowq.tasks.arguments import Arguments
from django_flowq.tasks.limits import LIMIT_VALIDATORS, TENANT, Concurrency, Debounce, Limit

# The key in `Job.traits` of the `TaskLimits.signature` under which the job's limit key was computed.
SIGNATURE_TRAIT = "limits"

_MAX_CLOSURE_DEPTH = 3

extra_concurrency_names: set[str] = set()
"""The names of the concurrency limits that are not the first of some task that this process has imported."""


@dataclass(frozen=True, eq=False, slots=True)
class BoundLimit:
    """One limit of one task."""

    option: str
    limit: Limit
    # The limit's own name, or else one derived from the task's.
    name: str
    is_keyed: bool
    # None unless the key depends on the call's arguments.
    read_key: key_digest.KeyReader | None
    # The digest's index among the extra digests of a limit key, or None if it is not one of them.
    extra_index: int | None
    keyless_digest: str

    @property
    def lock_name(self) -> str:
        return f"{self.option.removesuffix('_limit')} {self.name}"


class TaskLimits:
    def __init__(
        self,
        task_name: str,
        arguments: Arguments,
        own_limits: Mapping[str, tuple[Limit, ...] | None],
        defaults: Mapping[str, Any],
        debounce: Debounce | None,
        is_batch: bool,
        is_encrypted: bool,
    ) -> None:
        """An option whose value in `own_limits` is None takes its value from `defaults`."""
        self.defaults = defaults
        self.declared: dict[str, tuple[Limit, ...]] = {
            option: defaults.get(option, ()) if (limits := own_limits[option]) is None else limits
            for option in LIMIT_VALIDATORS
        }
        for limits in (self.declared["concurrency"], defaults.get("concurrency", ())):
            extra_concurrency_names.update(limit.name for limit in limits[1:] if limit.name)
        self.bound: list[BoundLimit] = []
        self.extras: list[BoundLimit] = []
        if debounce and not self.declared["concurrency"]:
            # Keeps a debounced job's next run from overlapping or overtaking the previous one.
            self.bound.append(BoundLimit("concurrency", Concurrency(1), task_name, True, None, None, ""))
        for option, limits in self.declared.items():
            for index, limit in enumerate(limits):
                self._bind(option, index, limit, task_name, arguments)
        # The limits whose digests are the first two parts of a limit key.
        self.slot, self.bucket = (
            next((bound for bound in self.bound if bound.option == option), None)
            for option in ("concurrency", "rate_limit")
        )
        slot_limit = self.slot.limit if self.slot and isinstance(self.slot.limit, Concurrency) else None
        # Batches are not ordered: an item that awaits a retry must not block the rest.
        self.is_ordered = isinstance(slot_limit, Concurrency) and slot_limit.is_ordered and not is_batch
        self.stops_on_dead_letter = isinstance(slot_limit, Concurrency) and slot_limit.stop_on_dead_letter
        self.is_limited = bool(self.bound) or is_batch
        self.lock_names = {bound.lock_name for bound in self.bound}
        # It changes when the same call may get another limit key. The limits' numbers are not part of it.
        self.signature = key_digest.compute_digest(
            [(bound.option, bound.name, _describe_key(bound.limit.key)) for bound in self.bound],
            debounce and [_describe_key(debounce.key)],
            is_batch,
            is_encrypted,
        )[:8]
        # The signature as it appears in the JSON text of `traits`.
        self.signature_json = f'"{SIGNATURE_TRAIT}":"{self.signature}"'

    def _bind(self, option: str, index: int, limit: Limit, task_name: str, arguments: Arguments) -> None:
        name = limit.name or (f"{task_name}#{index}" if index else task_name)
        is_keyed = limit.key is not None
        # A running job's limit key is what a concurrency limit counts, so it is stored even without a key.
        is_extra = is_keyed if option == "breaker" else index > 0
        read_key = None
        if limit.key is not None and limit.key is not TENANT:
            read_key = key_digest.build_key_reader(option, limit.key, arguments)
        extra_index = len(self.extras) if is_extra else None
        keyless_digest = key_digest.compute_digest(name, None)
        self.bound.append(BoundLimit(option, limit, name, is_keyed, read_key, extra_index, keyless_digest))
        if is_extra:
            self.extras.append(self.bound[-1])


def _describe_key(key: Any, depth: int = 0) -> Any:
    """Return a description of `key` that is equal in all processes that run the same code."""
    if key is None or key is TENANT or isinstance(key, str):
        return key
    if not isinstance(key, FunctionType) or depth > _MAX_CLOSURE_DEPTH:
        return type(key).__qualname__
    code = key.__code__
    constants = [constant for constant in code.co_consts if isinstance(constant, str | int | float)]
    captured = []
    for cell in key.__closure__ or ():
        try:
            value = cell.cell_contents
        except ValueError:
            continue
        if isinstance(value, str | FunctionType):
            captured.append(_describe_key(value, depth + 1))
    return code.co_code, code.co_names, code.co_varnames, constants, captured
