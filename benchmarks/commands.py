"""Runs the `mmnmt` command in a subprocess."""

import subprocess
import sys
from pathlib import Path


def run_mmnmt(log_path: Path, *arguments: object) -> None:
    """Run `mmnmt` with `arguments` and append its output to `log_path`. Exits if the command fails."""
    print(f"{log_path.stem}: mmnmt {arguments[0]}", file=sys.stderr, flush=True)
    with log_path.open("a") as file:
        if subprocess.run([sys.executable, "-m", "mmnmt", *map(str, arguments)], stdout=file, stderr=file).returncode:
            raise SystemExit(f"mmnmt {arguments[0]} failed; see {log_path}")
