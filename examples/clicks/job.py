"""The flow: a count for each page, the ten largest, the latest five, and a feed of the clicks themselves."""

import logging
import os
from collections import Counter

from flowlet import Checkpoints, Flow, Job, Restart, agg
from flowlet.connectors.app import Feed, Inbox

TOP, LATEST = "top", "latest"


def ten_largest(leaders: dict[str, int], changed: dict[str, int]) -> dict[str, int]:
    """Counts only grow, so a page that has dropped out can only come back with a change of its own."""
    return dict(Counter(leaders | changed).most_common(10))


inbox: Inbox[str] = Inbox()
feed: Feed[str] = Feed(buffer=100)

flow = Flow("clicks", on_error="dead_letter")  # Or a click that fails a step would fail every start.
flow.dead_letters.for_each(logging.getLogger("clicks").error, name="dead letters")
pages = flow.source(inbox, name="inbox")
pages.sink(feed, name="feed")
per_page = pages.key_by(lambda page: page).aggregate(agg.Count(), name="counts")
changed = per_page.changes().map(lambda change: {change.key: change.new or 0})
leaders = changed.key_by(lambda _: TOP).reduce(ten_largest, name="top")
listed = pages.map(lambda page: [page])
last_five = listed.key_by(lambda _: LATEST).reduce(lambda old, new: (new + old)[:5], name="latest")

job = Job(flow, checkpoints=Checkpoints(os.environ.get("CLICKS_STATE", "state/clicks")), restart=Restart(3))
counts, top, latest = job.table(per_page), job.table(leaders), job.table(last_five)
