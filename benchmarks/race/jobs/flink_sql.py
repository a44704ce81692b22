"""The workloads and Nexmark in Flink SQL, where no Python touches a record.

Mini-batches, which its tuning guide advises for aggregates, stay off: window aggregates batch by themselves, `keyed`
must emit every change, and q4 gains nothing. A column named `..._at` is read back as epoch milliseconds.
"""

from benchmarks.nexmark.events import LONGEST_AUCTION_MS
from benchmarks.race.jobs.flink import bids_table, json_table, run_table


def tumble(table, size="'10' SECOND"):
    return f"TABLE(TUMBLE(TABLE {table}, DESCRIPTOR(t), INTERVAL {size}))"


def sessions(gap_ms):
    """Flink merges bids that are exactly one gap apart, so its gap is 1 ms shorter."""
    return f"""
        SELECT bidder, window_start AS start_at, window_end + INTERVAL '0.001' SECOND AS end_at, COUNT(*)
        FROM TABLE(SESSION(TABLE bid PARTITION BY bidder, DESCRIPTOR(t), INTERVAL '{(gap_ms - 1) / 1000}' SECOND))
        GROUP BY bidder, window_start, window_end"""


HOP = "TABLE(HOP(TABLE bid, DESCRIPTOR(t), INTERVAL '2' SECOND, INTERVAL '10' SECOND))"
WORKLOADS = {
    "etl": "SELECT auction, price * 908 / 1000 FROM bid WHERE price > 2000",
    "keyed": "SELECT bidder, SUM(CAST(price AS BIGINT)) FROM bid GROUP BY bidder",
    "tumbling": f"""
        SELECT auction, window_start AS start_at, window_end AS end_at, SUM(CAST(price AS BIGINT)) FROM {tumble("bid")}
        GROUP BY auction, window_start, window_end""",
    "sliding": f"""
        SELECT auction, window_start AS start_at, window_end AS end_at, COUNT(*) FROM {HOP}
        GROUP BY auction, window_start, window_end""",
    "session": sessions(5000),
}

EVENT_COLUMNS = """
    kind STRING, id BIGINT, name STRING, city STRING, state STRING, seller BIGINT, category INT, expires BIGINT,
    auction BIGINT, bidder BIGINT, price BIGINT, ts BIGINT"""
NEXMARK_VIEWS = {
    "person": "SELECT id, name, city, state, t FROM events WHERE kind = 'person'",
    "auction": "SELECT id, seller, category, expires, ts, t FROM events WHERE kind = 'auction'",
    "bid": "SELECT auction, bidder, price, ts, t FROM events WHERE kind = 'bid'",
    # For q6, whose OVER cannot take the retractions of q4's join. There an auction's time is its expiry, so a window
    # of 1 ms gives each sale once.
    "offer": f"""
        SELECT a.id, a.seller, b.price, a.t FROM auction a JOIN bid b ON b.auction = a.id
        WHERE b.t BETWEEN a.t - INTERVAL '{LONGEST_AUCTION_MS // 1000}' SECOND AND a.t
            AND b.ts >= a.ts AND b.ts < a.expires""",
    "sale": f"""
        SELECT seller, MAX(price) AS price, window_time AS t FROM {tumble("offer", "'0.001' SECOND")}
        GROUP BY id, seller, window_start, window_end, window_time""",
}
NEXMARK = {
    "q0": "SELECT auction, bidder, price, ts FROM bid",
    "q1": "SELECT auction, bidder, price * 908 / 1000, ts FROM bid",
    "q2": "SELECT auction, price FROM bid WHERE MOD(auction, 123) = 0",
    "q3": """
        SELECT p.name, p.city, p.state, a.id FROM person p JOIN auction a ON a.seller = p.id
        WHERE a.category = 10 AND p.state IN ('OR', 'ID', 'CA')""",
    # Quicker at this size than grouping `sale`, although its state grows for ever.
    "q4": """
        SELECT category, AVG(price) FROM (
            SELECT a.category, MAX(b.price) AS price FROM auction a JOIN bid b ON b.auction = a.id
            WHERE b.ts >= a.ts AND b.ts < a.expires GROUP BY a.id, a.category
        ) GROUP BY category""",
    "q5": f"""
        SELECT window_end AS end_at, auction, bids FROM (
            SELECT *, ROW_NUMBER() OVER (PARTITION BY window_start, window_end ORDER BY bids DESC, auction) AS place
            FROM (
                SELECT auction, window_start, window_end, COUNT(*) AS bids FROM {HOP}
                GROUP BY auction, window_start, window_end
            )
        ) WHERE place <= 1""",
    "q6": "SELECT seller, AVG(price) OVER (PARTITION BY seller ORDER BY t ROWS 9 PRECEDING) FROM sale",
    "q7": f"""
        SELECT auction, bidder, price, ts FROM (
            SELECT *, ROW_NUMBER() OVER (PARTITION BY window_start, window_end ORDER BY price DESC, ts) AS place
            FROM {tumble("bid")}
        ) WHERE place <= 1""",
    "q8": f"""
        SELECT p.id, p.name, p.window_start AS start_at
        FROM (SELECT * FROM {tumble("person")}) p JOIN (
            SELECT seller, window_start, window_end FROM {tumble("auction")} GROUP BY seller, window_start, window_end
        ) a ON a.seller = p.id AND a.window_start = p.window_start AND a.window_end = p.window_end""",
    "q11": sessions(10_000),
}


def run(job, path, rows):
    def build(_, tables):
        if job in WORKLOADS:
            tables.execute_sql(bids_table(path))
            return tables.sql_query(WORKLOADS[job])
        time = "COALESCE(expires, ts)" if job == "q6" else "ts"
        tables.execute_sql(json_table("events", path, EVENT_COLUMNS, time))
        for name, query in NEXMARK_VIEWS.items():
            tables.execute_sql(f"CREATE VIEW {name} AS {query}")
        return tables.sql_query(NEXMARK[job])

    return run_table(build, rows)
