import re

WINDOWED = """
    print("loading")
    timed = flow.source(JsonLinesSource("absent.jsonl"), time=EventTime("at"), name="in")
    hours = timed.key_by("k").window(windows.Tumbling(3600))
    hours.aggregate(agg.Count(), name="hours", parallelism=2).map(str).sink(JsonLinesSink("out.jsonl"), name="out")
    hours.late.sink(ListSink(), name="late")
"""


def test_text_shows_tasks_parallelism_and_routing_and_runs_nothing(project, tmp_path):
    project.write(WINDOWED)
    assert project.run("plan", "job.py").stdout.splitlines() == [
        "flow test",
        "task 1",
        "  in (source)",
        "  key_by-1 (key_by) <- in",
        "task 2 x2",
        "  hours (window) <- key_by-1 [by key]",
        "  map-1 (map) <- hours",
        "task 3",
        "  out (sink) <- map-1",
        "task 4",
        "  late (sink) <- hours [late]",
    ]
    assert project.run("plan", "job.py", "--no-chaining").stdout.count("task") == 6
    assert not (tmp_path / "out.jsonl").exists()


def test_names_stay_text_in_mermaid(project):
    name = '"]-->x\n<b>`_é_` #35; %%{init}%% fa:fa-car $$ |a_b'
    project.write(f"flow.source(IterableSource([])).split(str, [{name!r}])[{name!r}].sink(ListSink(), name={name!r})")
    graph = project.run("plan", "job.py", "--format", "mermaid").stdout
    assert re.sub(r'"(?:[\w -]|#\d+;)*"', "L", graph).splitlines() == [
        "flowchart LR",
        "  subgraph task1[L]",
        "    step1[L]",
        "    step2[L]",
        "  end",
        "  subgraph task2[L]",
        "    step3[L]",
        "  end",
        "  step1 --> step2",
        "  step2 ==>|L| step3",
    ]
    label = re.search(r'step3\["(.*)"\]', graph)[1]
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == name
    assert label.count("_") == 1


def test_a_flow_that_cannot_run_is_refused_by_both_commands(project):
    project.write("flow.source(IterableSource([]))")
    for command in ("plan", "run"):
        done = project.run(command, "job.py")
        assert done.returncode == 1 and "sink" in done.stderr and "Traceback" not in done.stderr


DIVIDED = """
    timed = flow.source(JsonLinesSource("*.jsonl"), time=EventTime("at"), name="in")
    hours = timed.key_by("k", name="keys").window(windows.Tumbling(3600)).aggregate(agg.Count(), name="hours")
    hours.rebalance().map(str, name="slow").sink(JsonLinesSink("out"), name="out")
    timed.broadcast().for_each(print, name="each")
    alone = Flow("alone")
    alone.source(IterableSource([])).sink(JsonLinesSink("out"))
    embedded = Flow("embedded")
    embedded.source(IterableSource([])).sink(ListSink())
"""


def test_workers_show_what_crosses_and_what_runs_in_one(project):
    project.write(DIVIDED)
    text = project.run("plan", "job.py", "--workers", "3").stdout
    assert text.startswith("flow test on 3 workers\ntask 1 in every worker\n") and "nothing" not in text
    assert re.findall(r"<- send (.*) \[(.*)\]", text) == [
        ("partials of keys to hours", "by key across workers as partial results"),
        ("hours to slow", "in turn across workers"),
        ("slow to out", "gathered across workers"),
        ("in to each", "to all across workers"),
    ]
    assert re.search(r"only in worker 0\n  out \(sink\)", text)
    assert project.run("plan", "job.py", "--workers", "3", "--format", "mermaid").stdout.count("-.->|") == 4
    assert "nothing in this flow is divided" in project.run("plan", "job.py:alone", "--workers", "2").stdout
    refused = project.run("plan", "job.py:embedded", "--workers", "2")
    assert refused.returncode == 1 and "Run this flow as a Job" in refused.stderr
