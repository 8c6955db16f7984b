"""One client's buffer of unsent states. The hub writes to it without blocking; a transport reads it."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from django_flowq.api.callers import Caller
from django_flowq.db import sizes

# A stream cannot detect a logout, so it ends after this time and the client authenticates again.
LOGIN_LIFETIME_SECONDS = 900.0
KEEPALIVE_INTERVAL_SECONDS = 15.0
_MAX_BACKLOG_STATES = 64
_PROGRESS_INTERVAL_SECONDS = 0.1


class State(NamedTuple):
    data: Any
    # What changes in a transition. States that share it differ only in progress.
    phase: Hashable
    is_final: bool = False


class Subscription:
    """The stream of one subject to one caller.

    `serialize` reduces a state's data to what the caller may see.
    """

    def __init__(
        self,
        kind: str,
        key: Any,
        caller: Caller,
        initial_state: State,
        serialize: Callable[[Any], Any] = lambda data: data,
    ) -> None:
        self.kind, self.key, self.caller = kind, key, caller
        self.topic = (kind, str(key))
        self.latest = initial_state
        self.is_closed = initial_state.is_final
        self.is_marked = False
        # The time.monotonic() at which the hub must poll it even without a notification.
        self.poll_at = 0.0
        self._serialize = serialize
        # A reader that falls far behind loses old states, never the newest.
        state_count = math.ceil(sizes.MAX_BYTES / len(msgspec.json.encode(initial_state.data)))
        self._unsent = deque([initial_state], min(state_count, _MAX_BACKLOG_STATES))
        self._last_frame = b""
        self._published_at = 0.0
        self._wake: Callable[[], object] = lambda: None
        self._ends_at = time.monotonic() + _get_lifetime(caller)

    def publish(self, state: State) -> None:
        if state == self.latest:
            return
        now = time.monotonic()
        if state.phase == self.latest.phase and now < self._published_at + _PROGRESS_INTERVAL_SECONDS:
            self.poll_at = min(self.poll_at, self._published_at + _PROGRESS_INTERVAL_SECONDS)
            return
        self.latest, self._published_at = state, now
        self._unsent.append(state)
        self.is_closed |= state.is_final
        self._wake()

    def close(self) -> None:
        """End the stream, because its subject was deleted or its key was revoked."""
        self.is_closed = True
        self._wake()

    def iterate_frames(self) -> Generator[bytes | None]:
        """Yield the JSON of each state, and None after each keep-alive interval without one."""
        woken = threading.Event()
        self._wake = woken.set
        while True:
            woken.clear()
            timeout = self._get_wait_timeout()
            yield from self._drain_frames()
            if not timeout:
                return
            if not woken.wait(timeout):
                yield None

    async def aiterate_frames(self) -> AsyncGenerator[bytes | None]:
        """The async version of `iterate_frames`."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The server is shutting down.
                loop.call_soon_threadsafe(woken.set)

        self._wake = wake
        while True:
            woken.clear()
            timeout = self._get_wait_timeout()
            for frame in self._drain_frames():
                yield frame
            if not timeout:
                return
            try:
                await asyncio.wait_for(woken.wait(), timeout)
            except TimeoutError:
                yield None

    def _get_wait_timeout(self) -> float:
        """Return 0 once the stream has ended. Call it before draining, or the last state could be lost."""
        return (
            0.0
            if self.is_closed
            else max(0.0, min(KEEPALIVE_INTERVAL_SECONDS, self._ends_at - time.monotonic()))
        )

    def _drain_frames(self) -> Generator[bytes]:
        while self._unsent:
            # Skip a change that affects only fields hidden from this caller.
            if (
                frame := msgspec.json.encode(self._serialize(self._unsent.popleft().data))
            ) != self._last_frame:
                self._last_frame = frame
                yield frame


def _get_lifetime(caller: Caller) -> float:
    """Return the stream's maximum duration. For an API key it is unlimited: the hub detects revocation."""
    if caller.grant:
        return caller.grant.expires - time.time()
    return math.inf if caller.key else LOGIN_LIFETIME_SECONDS
