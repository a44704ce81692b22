"""What each job must give, by DuckDB."""

from collections import Counter
from itertools import pairwise

import duckdb

from benchmarks.nexmark import answers as nexmark

WORKLOADS = {
    "etl": "SELECT auction, price * 908 // 1000 FROM bid WHERE price > 2000",
    "keyed": "SELECT bidder, sum(price) OVER (PARTITION BY bidder ORDER BY rowid) FROM bid",
    "tumbling": """
        SELECT auction, ts // 10000 * 10000 AS start, start + 10000, sum(price) FROM bid GROUP BY auction, start""",
    "sliding": """
        SELECT auction, (ts // 2000 - step) * 2000 AS start, start + 10000, count(*)
        FROM bid, range(5) AS steps(step) GROUP BY auction, start""",
    "session": nexmark.sessions_sql(5000),
}


def _increments(sums):
    """Of each bidder's running sums, which are the prices in whatever order they came."""
    steps = pairwise([(None, 0), *sorted(map(tuple, sums))])
    return [(key, total - (last if key == before else 0)) for (before, last), (key, total) in steps]


def difference(job, path, rows, *, in_order=True):
    """How the rows differ from DuckDB's, in words, or None. Input from several splits is not `in_order`."""
    if job in WORKLOADS:
        with duckdb.connect() as database:
            database.execute("CREATE TABLE bid AS FROM read_json(?)", [str(path)])
            wanted = database.sql(WORKLOADS[job]).fetchall()
        if job == "keyed" and not in_order:
            wanted, rows = _increments(wanted), _increments(rows)
        expected, got = Counter(wanted), Counter(map(tuple, rows))
    else:
        expected, got = Counter(nexmark.expected_rows(job, path)), Counter(nexmark.final_rows(job, rows))
    if not expected:
        return "no rows are expected: the input is too small"
    if got == expected:
        return None
    missing, extra = expected - got, got - expected
    return f"other rows: {missing.total():,} of {expected.total():,} are missing and {extra.total():,} are extra"
