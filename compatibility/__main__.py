"""python -m compatibility [--reuse-baseline] [PYTEST_ARGS]

Downloads the sdist of the installed Celery, runs its canvas and task suites on flowq and on Redis, and
fails if a test passes only on Redis without being listed in `differences.py`.
"""

import argparse
import os
import subprocess
import sys
import tarfile
from collections import Counter
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from compatibility.differences import find_reason
from tests.support.postgres import Postgres
from tests.support.processes import ROOT
from tests.support.redis_server import run_redis

SUITES = ("t/integration/test_canvas.py", "t/integration/test_tasks.py")
# Many of the tests use Redis to observe their tasks, and skip themselves unless the backend's URL starts so.
BACKEND_SCHEME = "redis-substitute"


def download_sdist(output_directory):
    name = f"celery-{version('celery')}"
    if not (output_directory / name).exists():
        requirement = f"celery=={version('celery')}"
        download = ["pip", "download", "--quiet", "--no-deps", "--no-binary=celery", requirement]
        subprocess.run([sys.executable, "-m", *download, "--dest", output_directory], check=True)
        with tarfile.open(output_directory / f"{name}.tar.gz") as archive:
            # Without the package itself, so that the tests import the installed one.
            members = [member for member in archive if not member.name.startswith(f"{name}/celery")]
            archive.extractall(output_directory, members, filter="data")
    return output_directory / name


def start_suites(source_directory, report_path, environment, pytest_args):
    plugins = ["-p", "celery.contrib.pytest", "-p", "rerunfailures", "-p", "timeout"]
    with report_path.with_suffix(".log").open("w") as log:
        return subprocess.Popen(
            [
                sys.executable,
                "-m",
                "pytest",
                "-v",
                f"--junitxml={report_path}",
                *plugins,
                *SUITES,
                *pytest_args,
            ],
            cwd=source_directory,
            env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "REDIS_HOST": "127.0.0.1"} | environment,
            stdout=log,
            stderr=log,
        )


def read_outcomes(report_path):
    outcomes = {}
    for case in ElementTree.parse(report_path).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        # A test that was rerun has several entries, and the last one counts.
        outcomes[f"{case.get('classname').rpartition('.')[2]}::{case.get('name')}"] = outcome
    return outcomes


def compare_outcomes(flowq_outcomes, redis_outcomes):
    """Print the counts and the differences. Return the number of unexplained differences."""
    for name, outcomes in (("Redis", redis_outcomes), ("flowq", flowq_outcomes)):
        print(f"{name}: {dict(sorted(Counter(outcomes.values()).items()))}")
    unexplained_count = 0
    for name, outcome in flowq_outcomes.items():
        if outcome != "passed" and redis_outcomes.get(name) == "passed":
            reason = find_reason(name)
            unexplained_count += reason is None
            print(f"{outcome}: {name}: {reason or 'UNEXPLAINED'}")
    return unexplained_count


def main():
    parser = argparse.ArgumentParser(prog="python -m compatibility")
    parser.add_argument("--output-directory", type=Path, default=ROOT / "build" / "celery")
    parser.add_argument("--reuse-baseline", action="store_true", help="Keep the last report from Redis.")
    options, pytest_args = parser.parse_known_args()
    output_directory = options.output_directory.resolve()
    source_directory = download_sdist(output_directory)
    flowq_report, redis_report = output_directory / "flowq.xml", output_directory / "redis.xml"
    flowq_report.unlink(missing_ok=True)
    print(f"The logs are in {output_directory}.", flush=True)
    with ExitStack() as stack:
        environment = {
            "REDIS_PORT": stack.enter_context(run_redis()),
            "TEST_BROKER": "flowq://",
            "TEST_BACKEND": f"{BACKEND_SCHEME}://",
            "DJANGO_SETTINGS_MODULE": "compatibility.settings",
            "DATABASE_URL": stack.enter_context(Postgres()).url,
            "PYTHONPATH": os.pathsep.join(map(str, (ROOT, source_directory))),
            "PYTEST_PLUGINS": "compatibility.plugin",
        }
        stack.enter_context(start_suites(source_directory, flowq_report, environment, pytest_args))
        if not (options.reuse_baseline and redis_report.exists()):
            url = f"redis://127.0.0.1:{(port := stack.enter_context(run_redis()))}"
            environment = {"REDIS_PORT": port, "TEST_BROKER": url, "TEST_BACKEND": url}
            stack.enter_context(start_suites(source_directory, redis_report, environment, pytest_args))
    outcomes = read_outcomes(flowq_report)
    return bool(compare_outcomes(outcomes, read_outcomes(redis_report))) or "passed" not in outcomes.values()


if __name__ == "__main__":
    sys.exit(main())
