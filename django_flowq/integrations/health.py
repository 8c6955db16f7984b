"""The HTTP server for liveness, readiness and metrics that the worker command starts for --health-port."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

from django.db import Error, connections

from django_flowq import validators
from django_flowq.exceptions import InvalidOption
from django_flowq.integrations import prometheus
from django_flowq.worker.supervisor.worker import Worker

logger = logging.getLogger("django_flowq")

_REQUEST_TIMEOUT_SECONDS = 5.0


class _Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


@contextmanager
def serve_health(worker: Worker, port: int, host: str = "") -> Iterator[None]:
    """Serve liveness, readiness and metrics for the length of the block, by default on every interface."""
    try:
        server = _Server(worker, host.strip(), validators.validate_integer("--health-port", port, 1, 65_535))
    except OSError as error:
        raise InvalidOption(
            "--health-port", f"cannot listen on {host}:{port} ({error.strerror}). Choose another."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, args=[0.2], name="flowq-health", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, worker: Worker, host: str, port: int) -> None:
        self.worker = worker
        # Limits concurrent scrapes to one database connection.
        self.scrape_lock = threading.Lock()
        if ":" in host or (not host and socket.has_dualstack_ipv6()):
            self.address_family = socket.AF_INET6
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def get_response(self, path: str) -> _Response:
        match path.partition("?")[0].strip("/").lower():
            case "health":
                return _build_probe_response(self.worker.is_alive, "alive")
            case "ready":
                return _build_probe_response(self.worker.is_ready, "ready")
            case "metrics":
                return self._get_metrics_response()
        return _Response(HTTPStatus.NOT_FOUND, b"Try /health, /ready or /metrics.\n")

    def _get_metrics_response(self) -> _Response:
        if not self.scrape_lock.acquire(timeout=_REQUEST_TIMEOUT_SECONDS):
            return _Response(
                HTTPStatus.SERVICE_UNAVAILABLE, b"An earlier scrape still awaits the database.\n"
            )
        try:
            return _Response(HTTPStatus.OK, *prometheus.render())
        except prometheus.MetricsUnavailable as error:
            return _Response(HTTPStatus.NOT_IMPLEMENTED, f"{error}\n".encode())
        except Error as error:
            logger.warning("Could not read the metrics: %s", error)
            return _Response(HTTPStatus.SERVICE_UNAVAILABLE, b"The database did not answer.\n")
        finally:
            self.scrape_lock.release()
            connections.close_all()


def _build_probe_response(is_ok: bool, state: str) -> _Response:
    if is_ok:
        return _Response(HTTPStatus.OK, f"{state}\n".encode())
    return _Response(HTTPStatus.SERVICE_UNAVAILABLE, f"not {state}\n".encode())


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _REQUEST_TIMEOUT_SECONDS

    def handle(self) -> None:
        # A probe that disconnects early needs no traceback.
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        response = self.server.get_response(self.path)
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(response.body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because probes would flood the worker's log."""
