"""Runs the flights job twice, kills it in the middle of the second run, and compares the results."""

import re
import subprocess
import sys
import time
from collections import Counter
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from . import data

HERE = Path(__file__).resolve().parent
HOURLY, LATE, LOG = "hourly.jsonl", "late.jsonl", "worker.log"
THROTTLED = [str(HERE / "throttled.py"), "--interval", "0.2", "--capacity", "4096"]

console = Console(highlight=False)


def main() -> None:
    console.rule("[bold]flowlet: a year of flights from New York, and one kill -9")
    console.print(data.CREDIT, style="dim")
    with console.status("Fetching and sorting the data (only the first time)"):
        departures = len(lines(data.prepare()))
    console.print(f"{departures:,} departures in the order the planes left, windowed by scheduled hour and airport.")

    with TemporaryDirectory() as first, TemporaryDirectory() as second:
        calm, killed = Path(first), Path(second)

        console.print("\n[bold]1. An uninterrupted run")
        began = time.monotonic()
        run_worker(calm, [str(HERE / "job.py")])
        console.print(f"   Finished in {time.monotonic() - began:.1f} s with {written(calm)}.")
        size = (calm / HOURLY).stat().st_size

        console.print("\n[bold]2. Again, with a slow sink that fills the queues")
        run_worker(killed, THROTTLED, size, kill_at=size // 2)
        console.print(f"   [red]Killed with SIGKILL[/] after {written(killed)}.")

        console.print("\n[bold]3. The same command once more")
        run_worker(killed, THROTTLED, size)
        resumed = re.search(r"checkpoint (\d+), which held ([\d,]+) records", (killed / LOG).read_text())
        assert resumed is not None
        console.print(f"   Resumed from checkpoint {resumed[1]} and restored [bold]{resumed[2]} records in flight[/].")
        console.print(f"   Finished with {written(killed)}.\n")

        console.print(worst_hours(killed))
        if any(Counter(lines(calm / name)) != Counter(lines(killed / name)) for name in (HOURLY, LATE)):
            raise SystemExit("The results differ from the uninterrupted run's.")
        console.print("[bold green]Every row equals the uninterrupted run's: none lost, none doubled.")


def run_worker(folder: Path, arguments: list[str], size: int | None = None, kill_at: int | None = None) -> None:
    """Runs `flowlet run` in the folder, to its end or until it has published `kill_at` of its `size` bytes."""
    command = [sys.executable, "-m", "flowlet", "run", *arguments, "--state", "state"]
    output = folder / HOURLY
    with (
        (folder / LOG).open("wb") as log,
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
        subprocess.Popen(command, cwd=folder, stderr=log) as worker,
    ):
        bar = progress.add_task("   results", total=size)
        try:
            while worker.poll() is None:
                published = output.stat().st_size if output.exists() else 0
                if kill_at is not None and published >= kill_at:
                    return
                progress.update(bar, completed=published)
                time.sleep(0.02)
        finally:
            worker.kill()
    if worker.returncode or kill_at is not None:
        raise SystemExit(f"The worker ended too soon:\n{(folder / LOG).read_text()}")


def lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines()


def written(folder: Path) -> str:
    return f"{len(lines(folder / HOURLY)):,} hourly rows and {len(lines(folder / LATE)):,} late flights"


def worst_hours(folder: Path) -> Table:
    # New York's offset is whole hours, so a time's first 13 characters name its hour.
    late = Counter((flight["airport"], flight["scheduled"][:13]) for flight in map(orjson.loads, lines(folder / LATE)))
    rows = {(row["airport"], row["hour"][:13]): row for row in map(orjson.loads, lines(folder / HOURLY))}
    figures = (Column(name, justify="right") for name in ("counted", "mean delay", "worst delay", "came late"))
    table = Table("airport", "scheduled hour", *figures, title="The hours with the most late flights", box=box.SIMPLE)
    for key in sorted(rows, key=lambda key: (-late[key], key))[:5]:
        row = rows[key]
        hour = f"{datetime.fromisoformat(row['hour']):%a %d %b %H:%M}"
        delays = f"{row['mean_delay']:.0f} min", f"{row['worst_delay']} min"
        table.add_row(row["airport"], hour, str(row["flights"]), *delays, str(late[key]))
    return table


if __name__ == "__main__":
    main()
