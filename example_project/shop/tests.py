"""How a project tests its own tasks: `python manage.py test`, with no worker."""

from datetime import timedelta
from unittest import mock

from django.core import mail
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.test import TestCase, override_settings

from django_flowq import PermanentError, testing
from shop import durable, flows, imports, tasks
from shop.models import Customer, Order, Product


class ShopTests(TestCase):
    def test_signup_repeated_address_sends_one_welcome(self):
        for email in ("new@example.com", " New@Example.com"):
            self.assertEqual(self.client.post("/signup", {"email": email}).status_code, 202)
        testing.assert_enqueued(tasks.send_welcome, customer=Customer.objects.get(), times=1)
        testing.drain()
        self.assertEqual([message.to for message in mail.outbox], [["new@example.com"]])

    def test_statement_runs_at_nine_in_customer_time_zone(self):
        self.client.post("/signup", {"email": "new@example.com", "time_zone": "Asia/Tokyo"})
        jobs = testing.drain(["emails"], schedules=True, advance=31 * 86_400)
        self.assertEqual((jobs[1].task_name, jobs[1].scheduled_for.hour), (tasks.send_statement.name, 0))

    def test_payment_repeated_delivery_counts_once(self):
        customer = Customer.objects.create()
        for _ in range(3):
            self.client.post(
                "/webhooks/payments", {"event_id": "evt_1", "customer": customer.pk, "cents": 500}
            )
            testing.drain()
        self.assertEqual(Customer.objects.get().balance_cents, 500)

    def test_order_unshippable_is_refunded_and_excluded_from_report(self):
        customer = Customer.objects.create()
        for country in ("DE", "AQ"):
            flows.build_order_saga(
                Order.objects.create(customer=customer, cents=700, country=country)
            ).start()
        with self.assertLogs("django_flowq", "ERROR"):
            testing.drain()
        self.assertEqual(Customer.objects.get().balance_cents, -700)
        report = flows.build_sales_report().start()
        testing.drain()
        self.assertEqual(report.wait(0).context["load"], "AQ: 0 cents\nDE: 700 cents")


class OnboardingTests(TestCase):
    def setUp(self):
        self.client.post("/signup", {"email": "new@example.com"})
        testing.drain()
        mail.outbox.clear()

    def activate(self):
        return self.client.post("/activate", {"email": "new@example.com"}).status_code

    def test_onboard_without_activation_reminds_on_days_three_and_six(self):
        reminder_counts = []
        for _ in range(10):
            testing.drain(advance=timedelta(days=1))
            reminder_counts.append(len(mail.outbox))
        self.assertEqual(reminder_counts, [0, 0, 1, 1, 1, 2, 2, 2, 2, 2])
        self.assertEqual(self.activate(), 410)
        testing.assert_no_failures()

    def test_onboard_with_repeated_activation_credits_once_and_stops_reminding(self):
        testing.drain(advance=timedelta(days=4))
        self.assertEqual([self.activate(), self.activate()], [202, 202])
        testing.drain(advance=True)
        self.assertEqual((Customer.objects.get().balance_cents, len(mail.outbox)), (500, 1))


class RefundTests(TestCase):
    def request_refund(self):
        customer, _ = Customer.objects.get_or_create()
        job = durable.refund_order.enqueue(Order.objects.create(customer=customer, cents=700, country="DE"))
        testing.drain()
        return job

    def test_refund_order_pays_only_after_an_approval(self):
        jobs = [self.request_refund() for _ in range(3)]
        jobs[0].send_message("approval", True)
        jobs[1].send_message("approval", False)
        testing.drain(advance=True)
        self.assertEqual([job.wait(0).return_value for job in jobs], ["refunded", "rejected", "expired"])
        self.assertEqual((Customer.objects.get().balance_cents, len(mail.outbox)), (700, 3))


@override_settings(STORAGES={"default": {"BACKEND": "django.core.files.storage.InMemoryStorage"}})
@mock.patch.object(imports, "ROWS_PER_CHUNK", 1)
class ImportTests(TestCase):
    def run_import(self, text, **context):
        context = testing.FakeContext(**context)
        imports.import_products(context, default_storage.save("products.csv", ContentFile(text.encode())))
        return context

    def test_import_any_separator_or_spacing_gives_same_rows(self):
        for separator in ",;\t":
            self.run_import("\ufeff\r\nCents| Name\r\n250.00|Green\xa0tea \r\n|\r\n".replace("|", separator))
        self.assertEqual(list(Product.objects.values_list("name", "cents")), [("Green tea", 250)] * 3)

    def test_import_ambiguous_line_is_reported_and_imports_nothing(self):
        for line in ("mug,12.000", "Total,250", ",5", "mug\0,5", "mug,1,200"):
            with self.subTest(line), self.assertRaisesMessage(PermanentError, "Line 3"):
                self.run_import(f"name,cents\ntea,250\n{line}\n")
        self.assertFalse(Product.objects.exists())

    def test_import_with_checkpoints_resumes_without_lowering_progress(self):
        context = self.run_import("name,cents\ntea,1\nmug,2\n", checkpoints={"check": 2, "to 1": None})
        self.assertEqual(Product.objects.get().name, "mug")
        self.assertEqual([report["done"] for report in context.reported], [2])
