"""Each peer's own virtual environment, installed on first use."""

import subprocess
import sys
import venv

from benchmarks.harness import CACHE

ORJSON = "orjson==3.13.0"
REQUIREMENTS = {
    "bytewax": ["bytewax==0.21.1", ORJSON],
    "quix": ["quixstreams==3.28.1", ORJSON],
    "flink": ["apache-flink==2.3.0", ORJSON],
}


def python_of(environment):
    """The interpreter of a peer's environment, or for `None` our own."""
    if environment is None:
        return sys.executable
    home, wanted = CACHE / "peers" / environment, REQUIREMENTS[environment]
    python, receipt = home / "bin" / "python", home / "installed.txt"
    if not receipt.exists() or receipt.read_text().split() != wanted:
        print(f"Installing {' '.join(wanted)}", flush=True)
        venv.create(home, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *wanted], check=True)
        receipt.write_text("\n".join(wanted))
    return str(python)
