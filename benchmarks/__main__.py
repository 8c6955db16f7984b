"""python -m benchmarks [NAME ...] [--scale 0.1] [--runs 3]"""

import argparse
import json
import os
import sys
import traceback
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import django
from django.core.management import call_command

from tests.support.postgres import Postgres
lazy from benchmarks import harness


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help="Scenarios, or the files that hold them. Default: all.")
    parser.add_argument("--scale", type=float, default=1, help="Multiplies the number of jobs.")
    parser.add_argument("--runs", type=int, default=3, help="Each result is the median of this many.")
    parser.add_argument("--json", type=Path, help="Also write the results to this file.")
    options = parser.parse_args()
    with ExitStack() as stack:
        if "FLOWQ_BENCH_DATABASE_URL" not in os.environ:
            os.environ["FLOWQ_BENCH_DATABASE_URL"] = stack.enter_context(Postgres()).url
        os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.settings"
        django.setup()
        call_command("migrate", run_syncdb=True, verbosity=0)
        return run_scenarios(options, parser)


def run_scenarios(options, parser):
    for path in sorted(Path(__file__).parent.glob("*.py")):
        if "\n@scenario\n" in path.read_text():
            import_module(f"benchmarks.{path.stem}")
    labels = {
        name: {name, function.__module__.rpartition(".")[2]} for name, function in harness.SCENARIOS.items()
    }
    if unknown := set(options.names).difference(*labels.values()):
        parser.error(f"no scenario {', '.join(unknown)}. Choose from: {', '.join(labels)}")
    bench, failed_names = harness.Bench(options.scale, options.runs), []
    for name, measure in harness.SCENARIOS.items():
        if not options.names or labels[name].intersection(options.names):
            print(name, flush=True)
            try:
                bench.reset()
                measure(bench)
            except Exception:
                traceback.print_exc()
                failed_names.append(name)
    if options.json:
        options.json.write_text(json.dumps(bench.rows, indent=1))
    target_results = [row["met"] for row in bench.rows]
    met_count, missed_count = target_results.count(True), target_results.count(False)
    print(f"{met_count} targets met, {missed_count} missed, {len(failed_names)} scenarios failed")
    return bool(failed_names)


if __name__ == "__main__":
    sys.exit(main())
