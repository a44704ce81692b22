import asyncio
import socket
import ssl
from collections import namedtuple
from contextlib import ExitStack, suppress
from decimal import Decimal

import orjson
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlet import Checkpoints, Chunk, Flow, FlowError, Job, StepError
from flowlet.connectors import outages
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.connectors.socket import SocketSink, SocketSource
from flowlet.connectors.socket.lines import LineCutter
from flowlet.testing import check_sink, check_source
from tests.connectors.line_server import HOST, LineServer, reset
from tests.helpers import Scripted, rounds, until


@pytest.fixture
async def server():
    async with LineServer() as started:
        yield started


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        yield unused.getsockname()[1]


def contexts(name=HOST):
    """A server's and a client's, with a certificate for `name` from an authority made here."""
    authority, server, client = trustme.CA(), *map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    authority.issue_cert(name).configure_cert(server)
    authority.configure_trust(client)
    return server, client


def reading(port, on_error="fail", **options):
    """A job, its records and its dead letters."""
    flow, out, dead = Flow("reading"), ListSink(), ListSink()
    flow.source(SocketSource(HOST, port, backoff=0.002, **options), name="in", on_error=on_error).sink(out)
    if on_error == "dead_letter":
        flow.dead_letters.sink(dead)
    return Job(flow), out.items, dead.items


def writing(port, source, on_error="fail", **options):
    flow, dead = Flow("writing"), ListSink()
    flow.source(source).sink(SocketSink(HOST, port, backoff=0.002, **options), name="out", on_error=on_error)
    if on_error == "dead_letter":
        flow.dead_letters.sink(dead)
    return Job(flow), dead.items


async def finish(job):
    async with job:
        await job.wait()


async def test_the_source_loses_only_what_no_checkpoint_has(closed_port):
    with socket.create_server((HOST, 0)) as listener, ExitStack() as stack:
        listener.setblocking(False)
        connections = []

        def add(records):
            with suppress(BlockingIOError):
                while True:
                    connections.append(stack.enter_context(listener.accept()[0]))
            connections[-1].sendall("".join(f"{record}\n" for record in records).encode())

        await check_source(
            lambda: SocketSource(*listener.getsockname()),
            add=add,
            record="línea {}".format,
            guarantee="not_resumable",
            broken=lambda: SocketSource(HOST, closed_port),
        )


async def test_the_sink_is_at_least_once_while_its_connections_hold(server, closed_port):
    await check_sink(
        lambda: SocketSink(HOST, server.port),
        read=lambda: map(orjson.loads, server.lines),
        guarantee="at_least_once",
        broken=lambda: SocketSink(HOST, closed_port),
    )


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.text("ab\r\n", max_size=9).map(str.encode)))
def test_lines_do_not_depend_on_how_the_bytes_arrive(pieces):
    cutter, lines, failures = LineCutter(4, "here"), [], []
    for piece in [*pieces, b"\n"]:
        more, failed = cutter.feed(piece)
        lines, failures = lines + more, failures + failed
        assert len(cutter.unfinished) <= 5
    sent = [line.removesuffix(b"\r") for line in b"".join(pieces).split(b"\n")]
    assert lines == [line for line in sent if len(line) <= 4]
    assert len(failures) == len(sent) - len(lines)


@pytest.mark.parametrize("end", [asyncio.StreamWriter.close, reset])
async def test_an_outage_shows_and_half_a_line_is_not_joined_to_the_next_connection(server, caplog, end):
    job, lines, _ = reading(server.port)
    async with job:
        first = await server.connection(0)
        first.write(b"one\r\n\ntwo\nhal")
        await until(lambda: len(lines) == 3)
        server.stop()
        end(first)
        await until(lambda: "connection refused" in job.problems.get("in", ""))
        assert job.status == "unhealthy"
        await server.start()
        (await server.connection(1)).write(b"three\n")
        await until(lambda: len(lines) == 4)
        assert job.status == "running"
    assert lines == ["one", "", "two", "three"]
    assert "reading/in: dropped 3 bytes of a line" in caplog.text


async def test_pauses_double_up_to_a_limit_and_a_stop_ends_them(server, monkeypatch):
    pauses = []

    class Hurried:
        @staticmethod
        async def sleep(seconds):
            pauses.append(seconds)
            await asyncio.sleep(0)

    monkeypatch.setattr(outages, "asyncio", Hurried)
    job, _, _ = reading(server.port)
    async with job:
        first = await server.connection(0)
        server.stop()
        first.close()
        await until(lambda: len(pauses) >= 15)
    assert all(0.5 <= pause / min(0.002 * 2**tries, 5) <= 1 for tries, pause in enumerate(pauses))
    assert (job.status, job.problems) == ("stopped", {})


async def test_without_reconnection_the_input_ends_and_a_line_with_no_end_is_a_failure(server):
    job, records, dead = reading(server.port, "dead_letter", reconnect=False, decode=orjson.loads)
    async with job:
        connection = await server.connection(0)
        connection.write(b'1\n{"bad\n\xff\n2\n34')
        connection.close()
        await job.wait()
    assert (records, [each.record for each in dead]) == ([1, 2], [b'{"bad', b"\xff", b"34"])
    assert "in the middle of a line" in dead[-1].error.message


async def test_without_reconnection_a_reset_is_not_the_end_of_the_input(server):
    job, _, _ = reading(server.port, reconnect=False)
    async with job:
        reset(await server.connection(0))
        with pytest.raises(StepError, match="lost the connection"):
            await job.wait()


async def test_a_long_line_is_refused_before_its_end_and_none_of_it_becomes_a_record(server):
    job, lines, dead = reading(server.port, "dead_letter", max_line_bytes=1000)
    async with job:
        connection = await server.connection(0)
        connection.write(b"x" * 1000 + b"\n" + b"y" * 1001)
        await until(lambda: dead)
        connection.write(b"y" * 3_000_000 + b"\nnext\n")
        await until(lambda: len(lines) == 2)
    assert lines == ["x" * 1000, "next"]
    assert [each.record for each in dead] == [b"y" * 100]
    assert "more than 1000 bytes: raise max_line_bytes" in dead[0].error.message


async def test_a_record_with_a_line_break_never_becomes_two(server):
    records = ["text", "a\nb", b"bytes", b"c\rd", {"json": "e\nf"}, 1j, ""]
    job, dead = writing(server.port, IterableSource(records), "dead_letter")
    await finish(job)
    await until(lambda: len(server.lines) == 4)
    assert server.lines == ["text", "bytes", '{"json":"e\\nf"}', ""]
    assert [each.record for each in dead] == ["a\nb", b"c\rd", 1j]
    assert "would read it as two" in dead[0].error.message


async def test_records_become_the_json_that_other_sinks_write(server):
    job, _ = writing(server.port, IterableSource([{1: Decimal("0.10")}, namedtuple("Spot", "x y")(1, {2})]))
    await finish(job)
    await until(lambda: len(server.lines) == 2)
    assert server.lines == ['{"1":"0.10"}', '{"x":1,"y":[2]}']


async def test_a_quiet_sink_notices_an_outage_and_holds_its_records_until_it_is_over(server):
    job, _ = writing(server.port, source := Scripted())
    async with job:
        source.add("before")
        await until(lambda: server.lines)
        server.stop()
        (await server.connection(0)).close()
        await until(lambda: "connection refused" in job.problems.get("out", ""))
        source.add("during")
        await until(lambda: job.metrics().steps["out"].records_in == 2)
        await server.start()
        await until(lambda: len(server.lines) == 2)
        assert job.status == "running"
    assert server.received == [b"before\n", b"during\n"]


@pytest.mark.parametrize("secure", [False, True])
async def test_a_send_that_is_cut_off_starts_again_at_the_start_of_a_line(secure):
    ours, theirs = contexts() if secure else (None, False)
    line = "x" * 20_000_000
    async with LineServer(ours) as server:
        server.reading.clear()
        job, _ = writing(server.port, IterableSource([line]), tls=theirs)
        async with job:
            first = await server.connection(0)
            await until(lambda: not first.transport.is_reading())
            reset(first)
            server.reading.set()
            await job.wait()
        await until(lambda: server.received[-1].endswith(b"\n"))
        assert server.lines == [line]


async def test_a_server_that_takes_nothing_neither_holds_up_a_stop_nor_loses_the_line(server, tmp_path):
    line, flow = "x" * 20_000_000, Flow("writing")
    flow.source(Scripted(Chunk([line]))).sink(SocketSink(HOST, server.port))
    job = Job(flow, checkpoints=Checkpoints(tmp_path, interval=None))
    server.reading.clear()
    async with job:
        first = await server.connection(0)
        await until(lambda: not first.transport.is_reading())
        await job.stop(timeout=0)
    server.reading.set()
    async with job:
        await until(lambda: server.received[-1].endswith(b"\n"))
    assert server.lines == [line]


async def test_a_sink_closes_at_any_moment_of_connecting_again(server, monkeypatch):
    pausing = asyncio.Event()

    async def no_pause(seconds):
        pausing.set()

    monkeypatch.setattr("flowlet.connectors.socket.link.sleep_up_to", no_pause)
    for moment in range(30):
        sink, index = SocketSink(HOST, server.port), len(server.received)
        await sink.open(None)
        (await server.connection(index)).close()
        await pausing.wait()
        pausing.clear()
        await rounds(moment)
        async with asyncio.timeout(10):
            await sink.close()
        assert "flowlet socket" not in {task.get_name() for task in asyncio.all_tasks()}
        await rounds()  # For the server to accept what was on its way.


async def test_lines_travel_both_ways_over_tls():
    ours, theirs = contexts()
    async with LineServer(ours) as server:
        job, lines, _ = reading(server.port, tls=theirs)
        async with job:
            first = await server.connection(0)
            first.write(b"one\nhal")
            first.close()
            (await server.connection(1)).write(b"two\n")
            await until(lambda: len(lines) == 2)
        await finish(writing(server.port, IterableSource(lines), tls=theirs)[0])
        await until(lambda: server.lines == ["one", "two"])


@pytest.mark.parametrize(("name", "trusted"), [(HOST, False), ("another.example", True)])
async def test_a_certificate_of_an_unknown_authority_or_another_host_fails_the_start(name, trusted):
    ours, theirs = contexts(name)
    async with LineServer(ours) as server:
        with pytest.raises(StepError, match=r"certificate verify failed.*cafile="):
            await finish(reading(server.port, tls=theirs if trusted else True)[0])


async def test_a_server_that_does_not_answer_tls_fails_the_start_in_time(server):
    with pytest.raises(StepError, match=r"no answer in 0\.05 s.*speaks TLS"):
        await finish(reading(server.port, tls=contexts()[1], connect_timeout=0.05)[0])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((f"{HOST}:9", 9), {}, "no scheme and no port"),
        ((HOST, "9"), {}, "port must be a whole number of at least 1"),
        ((HOST, 65536), {}, "port can be at most 65535"),
        ((HOST, 9), {"tls": "ca.pem"}, "ssl.SSLContext"),
        ((HOST, 9), {"backoff": 0}, "more than zero"),
        ((HOST, 9), {"max_line_bytes": 0}, "max_line_bytes"),
        ((HOST, 9), {"decode": "json"}, "plain function"),
    ],
)
def test_a_wrong_argument_is_named(arguments, options, message):
    with pytest.raises(FlowError, match=message):
        SocketSource(*arguments, **options)
