"""Runs all benchmarks, or those named on the command line, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness import machine

known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
chosen = sys.argv[1:] or known
if unknown := set(chosen) - set(known):
    sys.exit(f"no benchmark is called {', '.join(sorted(unknown))}: choose from {', '.join(known)}")

print(machine(), flush=True)
commands = [[sys.executable, "-c", f"from benchmarks.bench_{name} import main; main()"] for name in chosen]
sys.exit(max(subprocess.run(command, check=False).returncode for command in commands))
