"""flowlet against other stream processors. `python -m benchmarks.race --help` says how to run it."""
