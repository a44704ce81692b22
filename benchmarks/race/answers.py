"""What each job must give, by DuckDB."""

from collections import Counter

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


def difference(job, path, rows):
    """How the rows differ from DuckDB's, in words, or None."""
    if job in WORKLOADS:
        with duckdb.connect() as database:
            database.execute("CREATE TABLE bid AS FROM read_json(?)", [str(path)])
            expected, got = Counter(database.sql(WORKLOADS[job]).fetchall()), Counter(map(tuple, rows))
    else:
        expected, got = Counter(nexmark.expected_rows(job, path)), Counter(nexmark.final_rows(job, rows))
    if not expected:
        return "no rows are expected: the input is too small"
    if got == expected:
        return None
    missing, extra = expected - got, got - expected
    return f"other rows: {missing.total():,} of {expected.total():,} are missing and {extra.total():,} are extra"
