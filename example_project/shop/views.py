import json
from zoneinfo import available_timezones

from django import forms
from django.contrib.admin.views.decorators import staff_member_required
from django.core.exceptions import BadRequest
from django.core.files.storage import default_storage
from django.db import transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from django_flowq import InvalidState, Job
from shop.durable import onboard
from shop.flows import adjust_balance
from shop.imports import import_products
from shop.models import Customer
from shop.tasks import send_statement, send_welcome


class SignupForm(forms.Form):
    email = forms.EmailField()
    time_zone = forms.ChoiceField(choices=[(zone, zone) for zone in available_timezones()], required=False)


class PaymentForm(forms.Form):
    event_id = forms.CharField(max_length=100)
    customer = forms.ModelChoiceField(Customer.objects.all())
    cents = forms.IntegerField(min_value=1, max_value=10**9)


def bind_form(form_class, request):
    """Return the form, bound to JSON or to ordinary form data."""
    if request.content_type != "application/json":
        return form_class(request.POST)
    try:
        return form_class({name: str(value) for name, value in json.loads(request.body).items()})
    except ValueError, AttributeError, RecursionError:
        raise BadRequest("The body must be a JSON object.") from None


def build_stream_path(job):
    return f"/flowq/api/v1/jobs/{job.id}/events?token={job.watch_token(result=True)}"


def build_accepted_response(request, job):
    """`status_url` streams the job's status until it is final, to curl or an EventSource. It needs no key."""
    status_url = request.build_absolute_uri(build_stream_path(job))
    return JsonResponse({"job_id": job.id, "status_url": status_url}, status=202)


@csrf_exempt
@require_POST
@transaction.atomic
def signup(request):
    if not (form := bind_form(SignupForm, request)).is_valid():
        return JsonResponse({"errors": form.errors}, status=400)
    email, zone = form.cleaned_data["email"].lower(), form.cleaned_data["time_zone"] or "UTC"
    customer, _ = Customer.objects.get_or_create(email=email, defaults={"time_zone": zone})
    # The customer, the schedule and the jobs commit together, or none of them does.
    send_statement.schedule(
        f"statement {customer.pk}",
        cron="0 9 1 * *",
        timezone=customer.time_zone,
        payload={"customer": customer.pk},
    )
    onboard.using(idempotency_key=email).enqueue(customer)
    return build_accepted_response(request, send_welcome.using(idempotency_key=email).enqueue(customer))


@csrf_exempt
@require_POST
def activate(request):
    """A real one would check a signed link first."""
    if not (form := bind_form(SignupForm, request)).is_valid():
        return JsonResponse({"errors": form.errors}, status=400)
    job = get_object_or_404(Job, task_name=onboard.name, idempotency_key=form.cleaned_data["email"].lower())
    try:
        job.send_message("activated", idempotency_key="activation")
    except InvalidState:
        return JsonResponse({"errors": {"email": ["The offer has expired."]}}, status=410)
    return build_accepted_response(request, job)


@csrf_exempt
@require_POST
def payment_webhook(request):
    """A real one would check the provider's signature first."""
    if not (form := bind_form(PaymentForm, request)).is_valid():
        return JsonResponse({"errors": form.errors}, status=400)
    event = form.cleaned_data
    idempotent_task = adjust_balance.using(idempotency_key=event["event_id"])
    return build_accepted_response(request, idempotent_task.enqueue(event["customer"], event["cents"]))


@staff_member_required
def import_page(request):
    job = None
    if upload := request.FILES.get("file"):
        job = import_products.enqueue(default_storage.save("products.csv", upload))
    return render(request, "shop/import.html", {"job": job})


@staff_member_required
def follow_import(request, job_id):
    """Redirects to the job's stream with a new token, each time that the page connects."""
    return redirect(build_stream_path(get_object_or_404(Job, id=job_id, task_name=import_products.name)))
