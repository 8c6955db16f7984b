"""The entry point of a worker process, which `launcher` starts. It imports no model before django.setup()."""

import os
import runpy
import sys
from types import ModuleType
from typing import Any

import django
from django.conf import settings
from django.core.signals import setting_changed
from django.db import connections

from django_flowq.tasks import extensions
from django_flowq.worker import launcher
from django_flowq.worker.programs import spawn_hooks

# At Python's 5 ms, busy handlers keep the claimer and the recorder waiting a second for each round trip.
_SWITCH_INTERVAL_SECONDS = 0.0005
# The name that multiprocessing uses, so that a handler's own child processes can unpickle its functions.
_MAIN_MODULE_NAME = "__mp_main__"

is_importing_main = False


def run_worker(pipe_descriptor: int) -> None:
    """Set Django up with the supervisor's state, received over `pipe_descriptor`, and run the process."""
    pipe = launcher.open_pipe(pipe_descriptor)
    try:
        pipe.send(os.getpid())
        inherited = pipe.recv()
    except EOFError, OSError:
        sys.exit(1)
    sys.argv = inherited["argv"]
    spawn_hooks.install_hooks()
    _import_main_module(*inherited["main_module"])
    # The supervisor's own values, which a test runner or a script may have changed since loading.
    settings.FLOWQ, settings.DEBUG = inherited["FLOWQ"], inherited["DEBUG"]
    for alias, name in inherited["database_names"].items():
        connections.settings[alias]["NAME"] = name
    # The main module's top level may have read the old value already.
    setting_changed.send(None, setting="FLOWQ", value=settings.FLOWQ, enter=True)
    django.setup()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)

    from django_flowq.worker.process.main import Process

    # A message of its own, because unpickling the options imports models.
    memory, lease_owner_id, options = pipe.recv()
    for extension in extensions.load_extensions():
        extension.start_process(options)
    Process(pipe, memory, lease_owner_id, options).run()
    for extension in extensions.installed:
        extension.stop_process()


def get_inherited_state() -> dict[str, Any]:
    """In the supervisor, return the state that `run_worker` applies."""
    main_module = sys.modules["__main__"]
    return {
        "argv": sys.argv,
        "main_module": (getattr(main_module.__spec__, "name", None), getattr(main_module, "__file__", None)),
        "FLOWQ": getattr(settings, "FLOWQ", {}),
        "DEBUG": settings.DEBUG,
        "database_names": {alias: connections[alias].settings_dict["NAME"] for alias in connections},
    }


def _import_main_module(module_name: str | None, path: str | None) -> None:
    """Run the top level of the supervisor's script, which may define tasks or prepare the environment."""
    global is_importing_main
    is_importing_main = True
    namespace = {}
    if module_name:
        # A package's __main__ has no guard around its entry point.
        if module_name.rpartition(".")[2] != "__main__":
            namespace = runpy.run_module(module_name, run_name=_MAIN_MODULE_NAME, alter_sys=True)
    elif path and os.path.isfile(path):
        namespace = runpy.run_path(path, run_name=_MAIN_MODULE_NAME)
    is_importing_main = False
    if namespace:
        sys.modules["__main__"] = sys.modules[_MAIN_MODULE_NAME] = module = ModuleType(_MAIN_MODULE_NAME)
        vars(module).update(namespace)
