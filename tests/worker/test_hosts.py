"""Workers in containers, on terminals, under gevent and under Django's parallel test runner."""

import os
import pty
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from django.db import connection

from tests.support.processes import build_environment, get_headless_apps
from tests.support.waiting import wait_until
from tests.worker import host_tasks, tasks
from tests.worker.support import get_outcomes

RUN_WORKER = ["-m", "django", "runworker", "--skip-checks"]
MANAGE_SCRIPT = """
if __name__ == "__main__":
    from django.core.management import execute_from_command_line
    execute_from_command_line()
"""


@pytest.fixture
def start_in_container(start_program):
    """Runs the worker as PID 1 of new namespaces, after the shell command `setup`."""
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("This host does not allow user namespaces.")

    def start(setup, *flags):
        command = [*unshare, "sh", "-c", f'{setup} && exec "$@"', "sh", sys.executable, *RUN_WORKER, *flags]
        script = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
        return start_program("-c", script, *command, **get_headless_apps()).wait_for_output("worker ready")

    return start


@pytest.mark.once
@pytest.mark.needs("unshare")
def test_run_as_pid_1_with_read_only_dev_shm_reaps_orphans(start_in_container, create_barrier):
    container = start_in_container("mount -t tmpfs -o ro none /dev/shm", "--max-jobs", 2)
    (supervisor,) = psutil.Process(container.process.pid).children()

    def start_orphan():
        assert host_tasks.start_background_program.enqueue(create_barrier()).wait(30).status == "completed"
        return wait_until(
            lambda: [process for process in supervisor.children(True) if process.name() == "sleep"]
        )[0]

    (orphan := start_orphan()).kill()
    wait_until(lambda: not orphan.is_running(), message="The guardian left a zombie.")

    orphan = start_orphan()
    wait_until(lambda: orphan.ppid() == supervisor.pid)
    orphan.kill()
    wait_until(lambda: not orphan.is_running(), message="PID 1 left a zombie.")


@pytest.mark.once
def test_max_memory_without_vmhwm_completes_job_and_replaces_process(start_program, tmp_path):
    (script := tmp_path / "manage.py").write_text(
        textwrap.dedent("""
            import builtins, io
            def open_without_vmhwm(path, *args, original=io.open, **kwargs):
                file = original(path, *args, **kwargs)
                if str(path).startswith("/proc/") and str(path).endswith("/status"):
                    with file:
                        return io.BytesIO(b"".join(line for line in file if b"VmHWM" not in line))
                return file
            builtins.open = io.open = open_without_vmhwm
        """)
        + MANAGE_SCRIPT
    )
    start_program(script, "runworker", "--skip-checks", "--max-memory", 200, **get_headless_apps())

    job = tasks.allocate_memory.enqueue(200).wait(60)

    assert get_outcomes(job) == ["completed"]
    wait_until(lambda: not psutil.pid_exists(job.result))


@pytest.mark.once
def test_concurrency_1_runs_handlers_on_the_main_thread(configure, embed_worker, create_barrier):
    configure(CLEANUP_TIME=3600)
    embed_worker(concurrency=1)
    worker_pid = tasks.get_pid.enqueue().wait(30).result

    for _ in range(2):
        assert host_tasks.use_signals.enqueue().wait(30).result == [[signal.SIGALRM], 0]
    timed_out = host_tasks.block_in_call.using(timeout=0.2).enqueue(create_barrier(), "recv")
    cancelled = host_tasks.block_in_call.enqueue(barrier := create_barrier(), "lock")
    barrier.wait_for_arrivals()
    cancelled.cancel()

    assert [get_outcomes(job.wait(30)) for job in (timed_out, cancelled)] == [["timed_out"], ["cancelled"]]
    assert tasks.get_pid.enqueue().wait(30).result == worker_pid


@pytest.mark.once
def test_breakpoint_on_a_terminal_reads_commands(transactional_db):
    job = host_tasks.use_debugger.enqueue()
    controller, terminal = pty.openpty()
    script = "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    command = [sys.executable, "-c", script, *RUN_WORKER, "--concurrency", "1", "--burst"]
    env = build_environment(**get_headless_apps()) | {"TERM": "dumb"}
    with subprocess.Popen(command, stdin=terminal, env=env) as worker, open(controller, "r+b", 0) as stream:
        os.close(terminal)
        for line in (b"values.append(22)\n", b"continue\n"):
            output = b""
            while b"(Pdb)" not in output:
                output += stream.read(4096)
            stream.write(line)
        assert job.wait(30).result == [20, 22]
        assert worker.wait(30) == 0


@pytest.mark.once
@pytest.mark.parametrize("arguments", ["", "thread=False"])
def test_start_under_gevent_is_refused_with_the_cause(start_program, tmp_path, arguments):
    patch = f"from gevent import monkey; monkey.patch_all({arguments})"
    (script := tmp_path / "manage.py").write_text(patch + MANAGE_SCRIPT)

    worker = start_program(script, "runworker", "--skip-checks", **get_headless_apps())

    assert worker.wait(30) == 1
    assert "gevent.monkey.patch_all()" in worker.output and "Traceback" not in worker.output


@pytest.mark.once
def test_start_worker_in_unguarded_script_names_the_guard(start_program, tmp_path):
    (script := tmp_path / "unguarded.py").write_text(
        "import django; django.setup(); import django_flowq; django_flowq.Worker().start()"
    )

    start_program(script, **get_headless_apps()).wait_for_output('`if __name__ == "__main__":`')


@pytest.mark.long
def test_worker_under_parallel_test_runner_runs_jobs(start_program, tmp_path):
    (tmp_path / "manage.py").write_text(MANAGE_SCRIPT)
    (tmp_path / "test_embedded.py").write_text(
        textwrap.dedent("""
            from django.test import TransactionTestCase
            from django_flowq import Worker
            from tests.app.models import Entry
            from tests.worker import tasks

            class First(TransactionTestCase):
                def test_write(self):
                    job = tasks.write.enqueue("written")
                    with Worker():
                        self.assertEqual(job.wait(60).status, "completed")
                    self.assertEqual(Entry.objects.get().label, "written")

            class Second(First):
                pass
        """)
    )
    name = f"{connection.settings_dict['NAME']}_p" if connection.vendor == "postgresql" else None
    database_settings = {"default": {**connection.settings_dict, "TEST": {"NAME": name}}}
    arguments = ["test", "test_embedded", "--parallel", 2, "--noinput"]

    runner = start_program(tmp_path / "manage.py", *arguments, DATABASES=database_settings)

    assert runner.wait(110) == 0 and "Ran 2 tests" in runner.output, runner.output
