import io
import secrets
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandError, call_command
from shop import durable, flows, tasks
from shop.models import Customer, Order

from django_flowq import Worker, logs

INSTRUCTIONS = """
The shop is running. Stop it with Ctrl-C.

  Admin        {site}/admin/django_flowq/   (user admin, password {password})
  CSV import   {site}/
  API docs     {site}/flowq/docs

  curl {site}/signup -d email=you@example.com
  curl {site}/flowq/api/v1/jobs -H 'Authorization: Bearer {key}' -H 'Content-Type: application/json' \\
    -d '{{"task_name": "echo", "payload": {{"hello": "world"}}}}'
  curl '{site}/flowq/api/v1/jobs?limit=3' -H 'Authorization: Bearer {key}'

  A job waits for this worker:
  node {directory}/remote_worker.mjs {site}/flowq {worker_key}
"""


class Command(BaseCommand):
    help = "Migrate, start the shop's server and a worker, run some jobs, and print the URLs."

    def add_arguments(self, parser):
        parser.add_argument("--port", type=int, default=8000)

    def handle(self, port, **options):
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            call_command("migrate", verbosity=0)
            server = stack.enter_context(start_server(port))
            stack.callback(server.terminate)
            logs.configure_console_logging(successes=True)
            stack.enter_context(Worker(grace=5, verbose=True))
            run_sample_jobs()
            site = f"http://127.0.0.1:{port}"
            keys = {"key": create_key("read_write"), "worker_key": create_key("worker")}
            print(
                INSTRUCTIONS.format(
                    site=site, password=reset_admin_password(), directory=settings.BASE_DIR, **keys
                ),
                flush=True,
            )
            server.wait()


def start_server(port):
    try:
        server_socket = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise CommandError(f"{error.strerror}. Choose another port: make demo ARGS='--port 8001'") from None
    with server_socket:
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "config.asgi:application",
            "--fd",
            str(server_socket.fileno()),
        ]
        options = ["--lifespan", "off", "--log-level", "warning", "--timeout-graceful-shutdown", "1"]
        return subprocess.Popen(command + options, cwd=settings.BASE_DIR, pass_fds=[server_socket.fileno()])


def run_sample_jobs():
    customer, _ = Customer.objects.get_or_create(email="first@example.com")
    tasks.shout.enqueue(text="hello from python")
    handles = [
        tasks.send_welcome.enqueue(customer),
        *(tasks.echo.enqueue(number=number) for number in range(3)),
    ]
    # The last cannot be shipped, so its charge is rolled back.
    for country in ("DE", "JP", "AQ"):
        order = Order.objects.create(customer=customer, cents=1200, country=country)
        handles.append(flows.build_order_saga(order).start())
    for handle in handles:
        handle.wait(timeout=60)
    # It waits for a message. Send `true` from its page in the admin.
    durable.refund_order.enqueue(Order.objects.filter(is_shipped=True).latest("pk"))
    flows.build_sales_report().start().wait(timeout=60)


def create_key(access):
    output = io.StringIO()
    name = f"demo {secrets.token_hex(3)}"
    call_command("flowq", "createkey", name, "--all-tenants", "--access", access, stdout=output)
    return output.getvalue().strip()


def reset_admin_password():
    password = secrets.token_urlsafe(9)
    admin, _ = User.objects.get_or_create(username="admin", defaults={"is_staff": True, "is_superuser": True})
    admin.set_password(password)
    admin.save()
    return password
