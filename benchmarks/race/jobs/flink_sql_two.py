"""Flink SQL with a parallelism of 2.

It gets the input as two files. A reader takes one file after another, so with more, most records would be late.
"""

from benchmarks.race.jobs import flink, flink_sql

flink.SETTINGS["parallelism.default"] = "2"
run = flink_sql.run
