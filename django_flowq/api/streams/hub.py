"""The poller that updates every subscription in this process. `sse` and `websockets` register with it."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from django_flowq.api.streams import feeds
from django_flowq.api.streams.poller import Poller, PollResult
from django_flowq.api.streams.subscription import Subscription
from django_flowq.db import database, notifications
from django_flowq.models import ApiKey

_MARK_RETRY_SECONDS = 0.02


class Hub(Poller[Subscription]):
    """A notification only names the row to read. The state that is sent always comes from the database."""

    channel = notifications.WATCH_CHANNEL

    def poll(self, subscribers: list[Subscription], poll_result: PollResult) -> float:
        if poll_result.is_full_poll:
            _close_revoked(subscribers)
        now = time.monotonic()
        notified_topics = {tuple(message.split(" ")[:2]) for message in poll_result.messages}
        due: defaultdict[feeds.Feed, list[Subscription]] = defaultdict(list)
        for subscription in subscribers:
            feed = feeds.BY_KIND[subscription.kind]
            may_have_changed = poll_result.is_full_poll or (poll_result.has_changed and feed.is_cheap)
            if not subscription.is_closed and (
                may_have_changed or now >= subscription.poll_at or subscription.topic in notified_topics
            ):
                subscription.poll_at = math.inf
                due[feed].append(subscription)
        for feed, subscriptions in due.items():
            # Mark before reading, so that every change is either read now or notified later.
            if poll_result.is_listening:
                _mark_watched(
                    feed, [subscription for subscription in subscriptions if not subscription.is_marked]
                )
            feed.update(subscriptions)
        return min(
            (subscription.poll_at for subscription in subscribers if not subscription.is_closed),
            default=math.inf,
        )


def _mark_watched(feed: feeds.Feed, subscriptions: list[Subscription]) -> None:
    marked = (
        feed.mark_watched({subscription.key for subscription in subscriptions}) if subscriptions else set()
    )
    for subscription in subscriptions:
        subscription.is_marked = subscription.key in marked
        if not subscription.is_marked:
            subscription.poll_at = time.monotonic() + _MARK_RETRY_SECONDS


def _close_revoked(subscriptions: list[Subscription]) -> None:
    if with_keys := [
        (subscription, subscription.caller.key.id)
        for subscription in subscriptions
        if subscription.caller.key
    ]:
        keys = database.get_queryset(ApiKey).filter(
            id__in={key_id for _, key_id in with_keys}, revoked_at=None
        )
        active_key_ids = set(keys.values_list("id", flat=True))
        for subscription, key_id in with_keys:
            if key_id not in active_key_ids:
                subscription.close()


_hub = Hub()


@contextmanager
def register_subscription(subscription: Subscription) -> Iterator[None]:
    if not subscription.is_closed:
        _hub.add_subscriber(subscription)
    try:
        yield
    finally:
        _hub.remove_subscriber(subscription)
