from flowlet import EventTime, Flow, agg, windows
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import IterableSource

flow = Flow("visitors")
# Far more than it counts exactly, so that it needs a sketch.
visits = [{"page": "home", "user": number % 1000, "at": 0} for number in range(3000)]
pages = flow.source(IterableSource(visits), time=EventTime("at", unit="s")).key_by("page")
counts = pages.window(windows.Tumbling(1)).aggregate(agg.ApproxCountDistinct("user"))
counts.map(lambda count: count.value).sink(JsonLinesSink("out.jsonl"), name="out")
