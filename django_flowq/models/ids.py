"""Generates version 7 UUIDs for primary keys. They sort by creation time, so age needs no other index."""

import os
import threading
import time
from uuid import UUID

import msgspec

_lock = threading.Lock()
_last_tick = 0
_decode_uuids = msgspec.json.Decoder(list[UUID]).decode


def generate_hex_ids(count: int) -> list[str]:
    """Return `count` ascending ids, all greater than any that this process generated before."""
    global _last_tick
    with _lock:
        # Twelve bits of sub-millisecond time (RFC 9562, section 6.2, method 3).
        tick = _last_tick = max(_last_tick + 1, time.time_ns() * 4096 // 1_000_000)
    high_bits = tick >> 12 << 16 | 0x7000 | tick & 0xFFF
    # The two variant bits, then a random start low enough for the increments not to overflow.
    first_id = (high_bits << 1 | 1) << 63 | int.from_bytes(os.urandom(8)) >> 3
    return [(first_id + offset).to_bytes(16).hex() for offset in range(count)]


def parse_uuids(hex_ids: list[str]) -> list[UUID]:
    return _decode_uuids(msgspec.json.encode(hex_ids))


def new_id() -> UUID:
    return parse_uuids(generate_hex_ids(1))[0]
