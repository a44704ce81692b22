"""What each query must give, by DuckDB."""

import duckdb

TABLES = """
CREATE VIEW person AS FROM events WHERE kind = 'person';
CREATE VIEW auction AS FROM events WHERE kind = 'auction';
CREATE VIEW bid AS FROM events WHERE kind = 'bid';
CREATE VIEW sale AS
    SELECT a.id, a.seller, a.category, a.expires, max(b.price) AS price
    FROM auction a JOIN bid b ON b.auction = a.id AND b.ts >= a.ts AND b.ts < a.expires GROUP BY ALL;
"""


def sessions_sql(gap_ms):
    return f"""
        SELECT bidder, min(ts), max(ts) + {gap_ms}, count(*) FROM (
            SELECT *, count(*) FILTER (pause >= {gap_ms}) OVER (PARTITION BY bidder ORDER BY ts) AS session
            FROM (SELECT bidder, ts, ts - lag(ts) OVER (PARTITION BY bidder ORDER BY ts) AS pause FROM bid)
        ) GROUP BY bidder, session"""


QUERIES = {
    "q0": "SELECT auction, bidder, price, ts FROM bid",
    "q1": "SELECT auction, bidder, price * 908 // 1000, ts FROM bid",
    "q2": "SELECT auction, price FROM bid WHERE auction % 123 = 0",
    "q3": """
        SELECT p.name, p.city, p.state, a.id FROM person p JOIN auction a ON a.seller = p.id
        WHERE a.category = 10 AND p.state IN ('OR', 'ID', 'CA')""",
    "q4": "SELECT category, sum(price) // count(*) FROM sale GROUP BY category",
    "q5": """
        SELECT (ts // 2000 + step) * 2000 AS until, auction, count(*) AS bids FROM bid, range(1, 6) AS steps(step)
        GROUP BY until, auction QUALIFY row_number() OVER (PARTITION BY until ORDER BY bids DESC, auction) = 1""",
    "q6": """
        SELECT seller, sum(price) OVER ten // count(*) OVER ten FROM sale
        WINDOW ten AS (PARTITION BY seller ORDER BY expires ROWS 9 PRECEDING)""",
    "q7": """
        SELECT auction, bidder, price, ts FROM bid
        QUALIFY row_number() OVER (PARTITION BY ts // 10000 ORDER BY price DESC, ts) = 1""",
    "q8": """
        SELECT DISTINCT p.id, p.name, p.ts // 10000 * 10000
        FROM person p JOIN auction a ON a.seller = p.id AND a.ts // 10000 = p.ts // 10000""",
    "q11": sessions_sql(10_000),
}


def expected_rows(query, path):
    with duckdb.connect() as database:
        database.execute("CREATE TABLE events AS FROM read_json(?)", [str(path)])
        database.execute(TABLES)
        return sorted(database.sql(QUERIES[query]).fetchall())


def final_rows(query, emitted):
    """A row of q4 replaces the one before it with the same category. All other rows are final."""
    return sorted(dict(emitted).items() if query == "q4" else map(tuple, emitted))
