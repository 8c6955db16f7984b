"""Counts the waiting jobs of queues that have a capacity, for backpressure. Other queues cost nothing."""

from collections import Counter
from collections.abc import Iterable

from django_flowq import conf
from django_flowq.db.queries import depth_counter


def get_capacity(queue_name: str) -> int | None:
    queue = conf.get_settings().queues.get(queue_name)
    return queue.capacity if queue else None


def adjust_queue_depth(change: int, queue_names: Iterable[str]) -> None:
    """Add `change` (+1 or -1) to a queue's depth for each entry of `queue_names`, in the open transaction."""
    if conf.get_settings().queues:
        counts = Counter(queue_names)
        depth_counter.add_depth_changes(
            {name: change * count for name, count in counts.items() if get_capacity(name)}
        )
