"""The HTTP API, for `path("flowq/", include("django_flowq.urls"))`."""

from django_flowq.api.urls import build_urlpatterns

app_name = "flowq"
urlpatterns = build_urlpatterns()
