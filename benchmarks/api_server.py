"""The API under ASGI, beside a bare DRF view to compare it with. It is its own URLconf."""

from django.core.asgi import get_asgi_application

application = get_asgi_application()

from django.urls import include, path  # noqa: E402
from rest_framework.response import Response  # noqa: E402
from rest_framework.views import APIView  # noqa: E402

from benchmarks.models import Account  # noqa: E402


class Bare(APIView):
    authentication_classes = permission_classes = ()

    def post(self, request):
        return Response({"id": Account.objects.create(balance=request.data["payload"]["n"]).pk}, 201)


urlpatterns = [path("flowq/api/v1/bare", Bare.as_view()), path("flowq/", include("django_flowq.urls"))]
