import asyncio
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from django_flowq import task
from tests.support.file_barrier import FileBarrier
from tests.worker.program_targets import describe_signals, record_pid_and_sleep

START_METHODS = ("fork", "spawn", "forkserver")
_shared_executor = ThreadPoolExecutor(1)


def get_shell_command(barrier):
    return f"echo $$ >> {barrier}; exec sleep 3600"


def start_by_every_means(barrier):
    """Start PROGRAM_COUNT programs, each of which writes its pid to `barrier`."""
    command = get_shell_command(barrier)
    programs = [
        subprocess.Popen(["sh", "-c", f"trap '' TERM; {command}"]),
        subprocess.Popen(["/bin/sh", "-c", f"sh -c '{command}'; true"], env={}, start_new_session=True),
        _shared_executor.submit(subprocess.Popen, command, shell=True).result(),
    ]
    os.system(f"setsid sh -c '{command}' &")
    os.posix_spawn("/bin/sh", ["sh", "-c", command], os.environ)
    threading.Thread(target=os.system, args=(command,), daemon=True).start()
    if not os.fork():
        record_pid_and_sleep(barrier)
    for method in START_METHODS:
        multiprocessing.get_context(method).Process(target=record_pid_and_sleep, args=(barrier,)).start()
    return programs


# Those of start_by_every_means, and a ProcessPoolExecutor's.
PROGRAM_COUNT = 11


@task(max_attempts=1)
def run_programs(barrier: str):
    programs = start_by_every_means(barrier)
    with ProcessPoolExecutor(1) as executor:
        executor.submit(record_pid_and_sleep, barrier).result()
    return len(programs)


@task(max_attempts=1)
async def async_run_programs(barrier: str):
    program = await asyncio.create_subprocess_shell(get_shell_command(barrier))
    await asyncio.gather(program.wait(), asyncio.to_thread(os.system, get_shell_command(barrier)))


@task(max_attempts=1)
def read_from_program(barrier: str):
    with subprocess.Popen(get_shell_command(barrier), shell=True, stdout=subprocess.PIPE) as program:
        return len(program.stdout.read())


@task
def start_background_program(barrier: str):
    os.system(f"sh -c '{get_shell_command(barrier)}' &")


@task(max_attempts=1)
def describe_programs():
    description = {"start_method": multiprocessing.get_start_method()}
    for method in START_METHODS:
        context = multiprocessing.get_context(method)
        (process := context.Process(target=time.sleep, args=(3600,))).start()
        process.terminate()
        process.join(20)
        with ProcessPoolExecutor(1, context) as executor:
            description[method] = [process.exitcode, *executor.submit(describe_signals).result()]
    if not (pid := os.fork()):
        sys.exit(7)
    description["exit_codes"] = [
        os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]),
        os.waitstatus_to_exitcode(os.system("exit 3")),
        os.waitstatus_to_exitcode(os.system("kill -TERM $$")),
        subprocess.call("kill -INT $$", shell=True),
    ]
    description["descriptors"] = os.popen("ls /proc/self/fd").read().split()
    return description


@task(max_attempts=1)
def block_in_call(barrier: str, call: str = "recv"):
    reader, writer = socket.socketpair()
    with reader, writer:
        FileBarrier(barrier).arrive()
        {"recv": lambda: reader.recv(1), "lock": threading.Event().wait}[call]()


@task(max_attempts=1)
def use_signals():
    received = []
    signal.signal(signal.SIGALRM, lambda number, _: received.append(number))
    signal.raise_signal(signal.SIGALRM)
    # Left for the next job.
    signal.signal(signal.SIGURG, signal.SIG_IGN)
    return [received, signal.alarm(3600)]


@task(max_attempts=1)
def use_debugger():
    values = [20]
    breakpoint()
    return values
