"""The limits on the payloads that the engine creates in one transaction, and a cache bounded in bytes.

Each of the engine's buffers (prefetched columns, decoded values, unwritten rows and jobs) is limited to
`db.sizes.MAX_BYTES`.
"""

from collections.abc import Callable

from django_flowq.db import sizes
from django_flowq.values.codec import Encoded

# For the payloads of one step's jobs, and for those of the steps of one tree that start in one transaction.
MAX_TOTAL_PAYLOAD_BYTES = 256 * 1024 * 1024
PAYLOADS_TOO_LARGE = (
    f"the steps that start together have over {MAX_TOTAL_PAYLOAD_BYTES:,} bytes of payloads in all. "
    "Store large values elsewhere and pass their keys"
)


def get_size(value: Encoded) -> int:
    return len(value.text) + len(value.types or "")


class BoundedCache[V]:
    """A cache that clears itself when a new entry would exceed `sizes.MAX_BYTES`."""

    def __init__(self) -> None:
        self._entries: dict[str, V] = {}
        self._total_bytes = 0

    def get_or_load(self, key: str, load: Callable[[], tuple[V, int]]) -> V:
        """`load` returns the value and its stored size."""
        if key not in self._entries:
            self.put(key, *load())
        return self._entries[key]

    def put(self, key: str, value: V, size: int) -> None:
        if self._total_bytes + size > sizes.MAX_BYTES:
            self._entries, self._total_bytes = {}, 0
        self._entries[key] = value
        self._total_bytes += size
