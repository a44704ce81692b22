"""The life of a job: start, run, stop."""
