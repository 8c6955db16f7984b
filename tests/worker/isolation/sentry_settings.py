"""The test settings with Sentry at its default integrations, sending every envelope to a file."""

import logging
from pathlib import Path

import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

from tests import settings

globals().update({name: value for name, value in vars(settings).items() if name.isupper()})


class FileTransport(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        with Path(settings.ENVELOPE_PATH).open("ab") as output:
            output.write(envelope.serialize() + b"\n")


sentry_sdk.init(
    dsn="http://key@127.0.0.1/1",
    transport=FileTransport,
    traces_sample_rate=1.0,
    integrations=[LoggingIntegration(event_level=logging.ERROR)] if settings.SENTRY_LOGGING else [],
)
sentry_sdk.set_tag("region", "eu")
