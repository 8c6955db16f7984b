"""Synchronization between a test and handlers in other processes."""

import asyncio
import os
import time
from pathlib import Path

from tests.support.waiting import wait_until


class FileBarrier(str):
    """The path of a file in which handlers log their arrival before they block. It needs no database."""

    @property
    def messages(self):
        return Path(self).read_text().splitlines() if os.path.exists(self) else []

    @property
    def arrivals(self):
        """The process id of each run that has started."""
        return [int(message) for message in self.messages if message.isdigit()]

    @property
    def is_open(self):
        return os.path.exists(f"{self}.open")

    def write_message(self, text):
        with open(self, "a") as log:
            log.write(f"{text}\n")

    def arrive(self):
        self.write_message(os.getpid())

    def open(self):
        Path(f"{self}.open").touch()
        return self

    def wait_for_arrivals(self, count=1):
        wait_until(lambda: len(self.arrivals) >= count, 60, f"Fewer than {count} runs arrived at {self}.")
        return self.arrivals

    def arrive_and_wait(self):
        self.arrive()
        while not self.is_open:
            time.sleep(0.02)

    async def aarrive_and_wait(self):
        self.arrive()
        while not self.is_open:
            await asyncio.sleep(0.02)
