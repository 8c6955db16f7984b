"""The HTTP API, which projects mount through `django_flowq.urls` and `django_flowq.routing`."""
