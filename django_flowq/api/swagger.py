"""Swagger UI views for `api.urls`.

Assets come from a Python package: no CDN, collectstatic or inline script.
"""

import re
from base64 import b64decode
from functools import cache
from importlib.resources import files
from urllib.parse import unquote_to_bytes

from django.http import HttpRequest, HttpResponse

from django_flowq.api.errors import ApiError

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>django-flowq API</title>
<link rel="icon" href="docs/favicon-32x32.png">
<link rel="stylesheet" href="docs/swagger-ui.css">
</head>
<body>
<div id="swagger-ui"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
</body>
</html>
"""
_START_SCRIPT = b'SwaggerUIBundle({url: "openapi.json", dom_id: "#swagger-ui", deepLinking: true});\n'
_SCRIPT_MEDIA_TYPE = "text/javascript; charset=utf-8"
_INLINE_IMAGE = re.compile(
    r'url\((?P<quote>"?)data:(?P<type>image/[\w+]+)[^,]*?(?P<base64>;base64)?,'
    r'(?P<data>(?:\\.|[^"\\])*?)(?P=quote)\)'
)


def serve_page(request: HttpRequest) -> HttpResponse:
    return HttpResponse(_PAGE)


def serve_asset(request: HttpRequest, name: str) -> HttpResponse:
    if name not in _load_assets():
        return ApiError(404, "There is no such file.").build_response()
    return HttpResponse(*_load_assets()[name], headers={"Cache-Control": "public, max-age=86400"})


@cache
def _load_assets() -> dict[str, tuple[bytes, str]]:
    """Return the content and media type of each asset, by file name."""
    directory = files("drf_spectacular_sidecar") / "static" / "drf_spectacular_sidecar" / "swagger-ui-dist"
    assets = {
        "start.js": (_START_SCRIPT, _SCRIPT_MEDIA_TYPE),
        "swagger-ui-bundle.js": ((directory / "swagger-ui-bundle.js").read_bytes(), _SCRIPT_MEDIA_TYPE),
        "favicon-32x32.png": ((directory / "favicon-32x32.png").read_bytes(), "image/png"),
    }

    def extract_image(image: re.Match[str]) -> str:
        """Serve a data: URL as a file, because a strict Content-Security-Policy blocks it."""
        decode = b64decode if image["base64"] else unquote_to_bytes
        name = f"image-{len(assets)}"
        assets[name] = (decode(image["data"].replace('\\"', '"')), image["type"])
        return f"url({name})"

    stylesheet = _INLINE_IMAGE.sub(extract_image, (directory / "swagger-ui.css").read_text("utf-8"))
    return assets | {"swagger-ui.css": (stylesheet.encode(), "text/css; charset=utf-8")}
