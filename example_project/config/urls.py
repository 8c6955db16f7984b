from django.contrib import admin
from django.urls import include, path
from shop import views

urlpatterns = [
    path("", views.import_page),
    path("imports/<uuid:job_id>/events", views.follow_import, name="follow_import"),
    path("signup", views.signup),
    path("activate", views.activate),
    path("webhooks/payments", views.payment_webhook),
    path("admin/", admin.site.urls),
    path("flowq/", include("django_flowq.urls")),
]
