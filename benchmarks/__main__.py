"""Runs each benchmark in a process of its own, in the environment that has its peer."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

# name: (virtual environment, module that must be importable there)
SUITES = {
    "by_hand": (None, "numpy"),
    "tf_data": (".venv-tensorflow", "tensorflow"),
    "grain_peer": (".venv-tensorflow", "grain"),
    "datarax_peer": (".venv-datarax", "datarax"),
    "shards": (".venv-tensorflow", "tensorflow"),
    "driver": (None, "numpy"),
    "stepping": (None, "optax"),
    "training": (None, "orbax"),
    "scaling": (None, "numpy"),
    "streams": (".venv-tensorflow", "grain"),
    "packing": (None, "grain"),
    "shapes": (".venv-tensorflow", "tensorflow"),
    "series": (None, "polars"),
    "host": (".venv-tensorflow", "grain"),
    "cumprod": (".venv-tensorflow", "tensorflow"),
    "graphs": (".venv-tensorflow", "tensorflow"),
    "while_loop": (None, "equinox"),
    "convolutions": (None, "equinox"),
    "functions": (None, "optax"),
    "chart": (None, "matplotlib"),
}


def has_module(python: Path, module: str) -> bool:
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return python.exists() and subprocess.run([python, "-c", probe], check=False).returncode == 0


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SUITES):
        sys.exit(f"No benchmark is called {sorted(unknown)}. Choose from {list(SUITES)}.")
    for name in names or SUITES:
        environment, module = SUITES[name]
        python = ROOT / environment / "bin/python" if environment else Path(sys.executable)
        print(f"\n## {name}\n", flush=True)
        if has_module(python, module):
            subprocess.run([python, "-m", f"benchmarks.{name}"], cwd=ROOT, check=True)
        else:
            print(f"Skipped: {environment} has no {module}. `make peers` installs it.")


main(sys.argv[1:])
