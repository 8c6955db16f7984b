"""The test settings with Sentry and OpenTelemetry set up as a project would, but writing to files."""

import json
import logging
from pathlib import Path

import sentry_sdk
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from sentry_sdk.integrations.logging import LoggingIntegration

from tests import settings

globals().update({name: value for name, value in vars(settings).items() if name.isupper()})
_directory = Path(settings.TELEMETRY_DIRECTORY)


class _FileTransport(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            with (_directory / "events").open("a") as sink:
                sink.write(json.dumps(event) + "\n")


sentry_sdk.init(
    dsn="http://key@127.0.0.1/1",
    transport=_FileTransport,
    integrations=[LoggingIntegration(event_level=logging.ERROR)],
    auto_enabling_integrations=False,
)

_exporter = ConsoleSpanExporter(
    out=(_directory / "spans").open("a"), formatter=lambda span: span.to_json(indent=None) + "\n"
)
_provider = TracerProvider()
_provider.add_span_processor(BatchSpanProcessor(_exporter))
trace.set_tracer_provider(_provider)
