"""Autodiscovery imports this, and this imports each area's `tasks.py`."""

from importlib import import_module
from pathlib import Path

for _path in sorted(Path(__file__).parent.parent.glob("*/tasks.py")):
    import_module(f"tests.{_path.parent.name}.tasks")
