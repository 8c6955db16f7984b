"""A django-tenants project, on the database that the test passes in FLOWQ_TEST_SETTINGS."""

from tests.settings import *  # noqa: F403
from tests.settings import DATABASES, FLOWQ

SHARED_APPS = [
    "django_tenants",
    "django.contrib.contenttypes",
    "django_flowq",
    "tests.tenants.schemas.customers",
]
TENANT_APPS = ["tests.tenants.schemas.shop"]
INSTALLED_APPS = SHARED_APPS + TENANT_APPS
TENANT_MODEL = "customers.Customer"
TENANT_DOMAIN_MODEL = "customers.Domain"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"
FLOWQ["DJANGO_TENANTS"] = True
