"""A loopback TCP proxy that stalls or closes database connections, for the tests of network faults."""

import select
import socket
import threading
from contextlib import suppress
from typing import NamedTuple


class TriggerPattern(NamedTuple):
    """Matches a request that contains `text`, on a connection that has already sent `after`."""

    text: bytes
    after: bytes


class ProxyConnection:
    """One client's connection, forwarded to the server."""

    def __init__(self, proxy, client):
        self.proxy = proxy
        self.client = client
        self.server = socket.create_connection(("127.0.0.1", proxy.server_port))
        self.has_sent_listen = False
        self.is_stalled = proxy.is_stalled
        self._drops_response = False
        self._armed_trigger = None
        for endpoint in (self.client, self.server):
            endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def forward_until_closed(self):
        with self.client, self.server, suppress(OSError):
            while self._forward_data():
                pass
        self.proxy.connections.discard(self)

    def close(self):
        with suppress(OSError):
            self.client.shutdown(socket.SHUT_RDWR)

    def _forward_data(self):
        """Forward what either side has sent. Return False when the connection must close."""
        for source in select.select([self.client, self.server], [], [])[0]:
            if not (data := source.recv(1 << 16)) or (source is self.server and self._drops_response):
                return False
            if source is self.client:
                self.has_sent_listen |= b"LISTEN " in data
                self._drops_response = self._consume_trigger(data)
            if not self.is_stalled:
                (self.server if source is self.client else self.client).sendall(data)
        return True

    def _consume_trigger(self, data):
        """Return whether `data` matches the proxy's trigger, and clear the trigger if so."""
        if not (trigger := self.proxy.trigger):
            return False
        if trigger.after in data:
            self._armed_trigger = trigger
        if is_match := self._armed_trigger is trigger and trigger.text in data:
            self.proxy.trigger = None
        return is_match


class Proxy:
    def __init__(self, server_port):
        self.server_port = server_port
        self.connections = set()
        self.is_stalled = False
        self.trigger = None

    def __enter__(self):
        self._server_socket = socket.create_server(("127.0.0.1", 0))
        self.port = self._server_socket.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        with self._server_socket, suppress(OSError):
            self._server_socket.shutdown(socket.SHUT_RDWR)
        for connection in list(self.connections):
            connection.close()

    @property
    def listeners(self):
        """The connections that have sent LISTEN and are not stalled."""
        return [
            connection
            for connection in list(self.connections)
            if connection.has_sent_listen and not connection.is_stalled
        ]

    def stall(self):
        """Discard all traffic, as a network partition does. A stalled connection never recovers."""
        self.is_stalled = True
        for connection in list(self.connections):
            connection.is_stalled = True

    def resume(self):
        """Forward new connections again."""
        self.is_stalled = False

    def drop_response_to(self, text, after=""):
        """Forward the next statement that contains `text`, then close its client's connection."""
        self.trigger = TriggerPattern(text.encode(), after.encode())

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._server_socket.accept()
                try:
                    connection = ProxyConnection(self, client)
                except OSError:
                    client.close()
                    continue
                self.connections.add(connection)
                threading.Thread(target=connection.forward_until_closed, daemon=True).start()
