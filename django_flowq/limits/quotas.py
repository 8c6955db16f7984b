"""The remaining capacity of each key of each limit, for `key_scanner` and `monitoring.waiting_reason`."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django_flowq.db.queries import limits
from django_flowq.db.records import ClaimedJob, Reservation
from django_flowq.limits import breakers, keys, overrides, rate_limits
from django_flowq.models import BreakerState
from django_flowq.tasks.limits import Breaker, Concurrency, RateLimit
from django_flowq.tasks.task_limits import BoundLimit, extra_concurrency_names


@dataclass(eq=False, slots=True)
class Quota:
    """The remaining capacity of one key of one limit, shared by all the limit keys that include it."""

    remaining: int
    # When an exhausted quota has capacity again, if that depends only on the time.
    available_at: float = math.inf


@dataclass(eq=False, slots=True, kw_only=True)
class ConcurrencyQuota(Quota):
    concurrency: Concurrency


@dataclass(eq=False, slots=True, kw_only=True)
class RateQuota(Quota):
    name: str
    rate: RateLimit
    bucket: str
    window: rate_limits.Window


@dataclass(eq=False, slots=True, kw_only=True)
class BreakerQuota(Quota):
    state_name: str
    breaker: Breaker
    half_open_state: BreakerState | None


class QuotaSet:
    """The quotas of one claim. Each is read once, and all tasks that share its limit use the same object."""

    def __init__(self, now: float, *, lock: bool, has_overrides: bool) -> None:
        self.now = now
        self._lock = lock
        self._has_overrides = has_overrides
        self._quotas: dict[str, dict[str, Quota]] = {}
        self._changed_windows: dict[str, rate_limits.Window] = {}
        self._changed_states: dict[str, BreakerState] = {}

    def load_quotas(
        self, bound: BoundLimit, digests: Collection[str], is_slot_idle: bool = False
    ) -> Mapping[str, Quota]:
        """Return the quotas of `bound` by digest, including those of `digests`.

        `is_slot_idle` asserts that no running job has one of `digests` as its slot.
        """
        loaded = self._quotas.setdefault(bound.lock_name, {})
        if missing := {digest for digest in digests if digest not in loaded}:
            effective: dict[str, Any] = (
                overrides.load_effective_limits(bound, missing)
                if self._has_overrides
                else dict.fromkeys(missing, bound.limit)
            )
            if isinstance(bound.limit, Concurrency):
                loaded.update(self._load_concurrency_quotas(bound, effective, is_slot_idle))
            elif isinstance(bound.limit, RateLimit):
                loaded.update(self._load_rate_quotas(bound, effective))
            else:
                loaded.update(self._load_breaker_quotas(bound, effective))
        return loaded

    def get_unknown_slot_quota(self, slot: str) -> Quota:
        """Return the quota of an idle `slot` whose limit this process does not know."""
        return self._quotas.setdefault("", {}).setdefault(slot, Quota(1))

    def record_starts(
        self, quotas: list[Quota], jobs: list[ClaimedJob], claimed_ns: int, start_delay: float
    ) -> None:
        """Count the claimed `jobs`, which start within `start_delay` seconds, against `quotas`."""
        for quota in quotas if jobs else ():
            if isinstance(quota, RateQuota):
                self._changed_windows[quota.bucket] = quota.window
                for job in jobs:
                    quota.window.add(latest := job.claimed_at + start_delay)
                    job.reservations += (
                        Reservation(quota.name, quota.rate, quota.bucket, latest, job.claimed_at, claimed_ns),
                    )
            elif isinstance(quota, BreakerQuota):
                for job in jobs:
                    job.breakers += ((quota.state_name, quota.breaker),)
                    if state := quota.half_open_state:
                        job.is_probe = True
                        state.probes.append(job.id.hex)
                        self._changed_states[state.name] = state

    def save_starts(self) -> None:
        """Store what `record_starts` counted. The caller must hold the limits' locks."""
        rate_limits.save_windows(self._changed_windows.items(), self.now)
        breakers.save_probes(self._changed_states.values())

    def _load_concurrency_quotas(
        self, bound: BoundLimit, limit_by_digest: dict[str, Concurrency], is_slot_idle: bool
    ) -> dict[str, Quota]:
        running = {} if is_slot_idle else limits.count_running_calls(limit_by_digest)
        if bound.extra_index is not None or bound.name in extra_concurrency_names:
            extra_calls = self._calls_by_extra_digest
            running = {digest: running.get(digest, 0) + extra_calls[digest] for digest in limit_by_digest}
        return {
            digest: ConcurrencyQuota(max(0, limit.limit - running.get(digest, 0)), concurrency=limit)
            for digest, limit in limit_by_digest.items()
        }

    @cached_property
    def _calls_by_extra_digest(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for limit_key, call_count in limits.count_running_calls_by_limit_key():
            for option, digest in keys.parse_extra_digests(limit_key):
                if option == "concurrency":
                    counts[digest] += call_count
        return counts

    def _load_rate_quotas(self, bound: BoundLimit, rate_by_bucket: dict[str, RateLimit]) -> dict[str, Quota]:
        quotas: dict[str, Quota] = {}
        for bucket, window in rate_limits.load_windows(rate_by_bucket, self.now).items():
            rate = rate_by_bucket[bucket]
            remaining = max(0, rate.limit - window.used)
            available_at = math.inf if remaining else window.get_available_time(rate.limit)
            quotas[bucket] = RateQuota(
                remaining, available_at, name=bound.name, rate=rate, bucket=bucket, window=window
            )
        return quotas

    def _load_breaker_quotas(self, bound: BoundLimit, by_digest: dict[str, Breaker]) -> dict[str, Quota]:
        digest_by_name = {breakers.get_state_name(bound, digest): digest for digest in by_digest}
        by_name = {name: by_digest[digest] for name, digest in digest_by_name.items()}
        return {
            digest_by_name[name]: BreakerQuota(
                capacity.remaining,
                capacity.available_at,
                state_name=name,
                breaker=by_name[name],
                half_open_state=capacity.half_open_state,
            )
            for name, capacity in breakers.load_capacities(by_name, self.now, self._lock).items()
        }
