"""Timestamps as databases, languages and protocols write them: the right instant, or an error that names the fix."""

import email.utils
import random
import time as clock
from datetime import UTC, date, datetime, timedelta, timezone
from types import SimpleNamespace
from zoneinfo import ZoneInfo, available_timezones

import duckdb
import numpy as np
import pandas as pd
import pytest
from dateutil import tz as dateutil_zones

from flowlet import EventTime, Flow, FlowError, StepError
from flowlet.connectors.kafka import KafkaRecord
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core.time_text import parse_datetime
from flowlet.core.zones import HOURS_BY_ABBREVIATION, in_zone

from .flows import counted

TEN = 1_706_695_200_000  # 2024-01-31 10:00:00 UTC, a Wednesday.
HOUR = 3_600_000
PARIS = ZoneInfo("Europe/Paris")


async def outcome_of(stamp, **options):
    """Its epoch milliseconds, or the error."""
    flow, dead = Flow("test"), ListSink()
    time = EventTime("ts", **options)
    out, _ = counted(flow.source(IterableSource([{"ts": stamp}]), time=time, on_error="dead_letter"), size_ms=1)
    flow.dead_letters.sink(dead)
    await flow.run()
    return out[0][0] if out else dead.items[0].error.message


def ms_of(text, tz=None):
    moment = parse_datetime(text, tz)
    assert moment.tzinfo is not None, text
    return (moment - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(milliseconds=1)


AT_TEN = """
2024-01-31T10:00:00z
2024-01-31t10:00:00Z
2024-01-31_10:00:00Z
2024-01-31-10:00:00Z
2024-01-31T10:00Z
2024-01-31T10Z
2024-01-31T12+02:00
2024-01-31T10:00:00-00:00
2024-01-31T10:00:00+00:00Z
2024-01-31T05:00:00\N{MINUS SIGN}05:00
2024-01-31T15:30:00+5:30
2024-01-30T24:00:00-10:00
20240131T100000Z
20240131T1200+0200
2024-01-31T100000Z
20240131 10:00:00Z
20240131100000Z
20240131100000.0Z
2024-W05-3T10:00Z
2024-031T10:00Z
2024-01-31 12:00:00+02
2024-01-31 10:19:32+00:19:32
2024-01-31 10:00:00.0 +00:00:00
2024-01-31 10:00:00 UTC
2024-01-31 10:00:00 utc
2024-01-31 10:00:00 (UTC)
2024-01-31 10:00:00.000 Z
2024-01-31 2:00:00.000 -0800
2024-01-31 12:00:00 GMT+2
2024-01-31 12:00:00 UTC+02:00
2024-01-31 12:00:00 UTC +02:00
2024-01-31 07:00:00 GMT-3
2024-01-31 08:00:00 Etc/GMT+2
2024-01-31 11:00:00.000 Europe/Paris
2024-01-31 07:00:00 America/Argentina/Buenos_Aires
2024-01-31 11:00:00 CET
2024-01-31 11:00:00+01:00 CET Europe/Paris
2024-01-31 11:00:00 +0100 CET m=+0.000012345
2024-01-31 13:00:00 +0300 +03
2024-01-31 18:00:00 +0800 CST
2024-01-31 10:00:00 +0000 UTC
2024-01-31T11:00+01:00[Europe/Paris]
2024-01-31T11:00:00[Europe/Paris]
2024-01-31T10:00Z[UTC]
2024-01-31T12:00+02:00[GMT+02:00]
2024-01-31T11:00:00+01:00[!Europe/Paris][u-ca=iso8601]
2024-01-31 10:00:00.000000 PM +12:00
2024-01-31 12:00:00 AM -10:00
2024-01-31-10.00.00.000000+00:00
2024/01/31 10:00:00 +0000
2024/1/31 10:00 UTC
2024.01.31 10:00:00 UTC
2024-Jan-31 10:00:00 UTC
31-JAN-24 12.00.00.000000 PM +02:00
31JAN2024:10:00:00 UTC
Wed, 31 Jan 2024 10:00:00 GMT
Wed, 31 Jan 2024 10:00:00 -0000
Wed, 31 Jan 2024 10:00:00 UT
Wed, 31 Jan 2024 05:00:00 EST
Wed, 31 Jan 2024 02:00:00 PST
Wed, 31 Jan 2024 11:00:00 +0100 (CET)
Wed, 31 Jan 2024 10:00:00.000000000 UTC +00:00
31 Jan 24 10:00 +0000
Wednesday, 31-Jan-24 10:00:00 GMT
Wed, 31-Jan-2024 10:00:00 GMT
Wed Jan 31 10:00:00 UTC 2024
Wed Jan 31 10:00:00 AM UTC 2024
Wed Jan 31 10:00:00 +0000 2024
Wed Jan 31 12:00:00 GMT+02:00 2024
Wed Jan 31 12:00:00 2024 +0200
Wed Jan 31 11:00:00.000 2024 CET
Wed 31 Jan 2024 10:00:00 AM UTC
Wed Jan 31 2024 12:00:00 GMT+0200 (Eastern European Standard Time)
Wed Jan 31 2024 11:00:00 GMT+0100 (heure normale d\N{RIGHT SINGLE QUOTATION MARK}Europe centrale (CET))
31/Jan/2024:03:00:00 -0700
[31/Jan/2024:10:00:00 +0000]
January 31, 2024 at 10:00:00\N{NARROW NO-BREAK SPACE}AM UTC
January 31st 2024, 10:00:00 a.m. UTC
Jan 31 2024 10:00:00:000AM +00:00
/Date(1706695200000)/
/Date(1706695200000+0200)/
""".strip().split("\n")


def test_each_spelling_gives_its_instant_whatever_zone_is_expected():
    for tz in (None, ZoneInfo("Asia/Tokyo")):
        assert {text: ms for text in AT_TEN if (ms := ms_of(f" {text}\n", tz)) != TEN or ms_of(text, tz) != TEN} == {}


def test_the_machines_zone_plays_no_part(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Shanghai")
        clock.tzset()
        try:
            assert set(map(ms_of, AT_TEN)) == {TEN}
            with pytest.raises(ValueError, match="'CST' is not the name of one"):
                parse_datetime("Wed Jan 31 18:00:00 CST 2024")
        finally:
            patch.undo()
            clock.tzset()


def test_what_other_programs_write_of_an_instant_is_read_as_that_instant():
    chance = random.Random(1)
    zones = [ZoneInfo(name) for name in ("UTC", "America/St_Johns", "Asia/Kathmandu", "Australia/Lord_Howe")]
    formats = ["%d/%b/%Y:%H:%M:%S %z", "%a %b %e %H:%M:%S %z %Y", "%A, %B %d, %Y %I:%M:%S %p %z", "%Y%m%dT%H%M%S%z"]
    formats += ["%Y-%m-%d %H:%M:%S %z %Z", "%G-W%V-%uT%H:%M:%S%z", "%Y-%jT%H%M%S%z", "%Y/%m/%d %H:%M:%S GMT%z"]
    seconds = [chance.randrange(6 * 10**8, 25 * 10**8) for _ in range(200)]
    for second in seconds:
        moment = datetime.fromtimestamp(second, chance.choice(zones))
        texts = [*map(moment.strftime, formats), email.utils.format_datetime(moment), moment.strftime("%d %b %y %X %z")]
        assert set(map(ms_of, texts)) == {second * 1000}, texts
    with duckdb.connect() as database:
        database.execute("set TimeZone = 'America/St_Johns'")
        query = "select ms, to_timestamp(ms / 1000)::varchar from (select unnest(?) * 1000 + 125 as ms)"
        assert [text for ms, text in database.execute(query, [seconds]).fetchall() if ms_of(text) != ms] == []


REFUSED = {
    "either order.*format=": ["01/02/2024 10:00:00 +0000", "31/01/2024 10:00:00Z", "1.2.2024", "01-02-24 10:00Z"],
    "only two digits": ["05-Jan-24", "05-Jan-24 10:00:00", "Jan 05 24 10:00Z"],
    "no such day": ["2024-02-30T10:00:00Z", "2024/31/01 10:00Z", "2024/13/01", "Jan 32 2024", "0 Jan 2024", "2024/1/0"],
    "no clock shows": ["2024-01-31T24:00:01Z", "2024-01-31T10:60:00Z", "2024-01-31T10:00:60Z"],
    "hours 1 to 12": ["2024-01-31 13:00:00 AM UTC", "2024-01-31 00:30 PM UTC"],
    "weekday": ["Tue, 31 Jan 2024 10:00:00 GMT"],
    "two different": ["2024-01-31T10:00:00+02:00Z", "2024-01-31 10:00 +0200 +0300", "2024-01-31 10:00 CET UTC"],
    "is no UTC offset": ["2024-01-31T10:00:00+24:00"],
    "one UTC offset.*tz=": ["2024-01-31 10:00:00 IST", "31 Jan 2024 10:00 CST", "2024-01-31 10:00 (later)"],
    "database has no": ["2024-01-31T10:00[Mars/Olympus]", "2024-01-31T10:00[../../etc/localtime]"],
    "is a number.*unit=.*format=": ["1700000000", "1701011200000", "20240131", "20240131100000", "1700000000.5"],
    "no timestamp": ["", " ", "NaT"],
    "no known spelling.*format=": [
        *("10:00:00Z", "Jan 31 10:00:00 UTC", "January 2024", "2024-01", "now", "infinity", "2024-01-31+02:00"),
        *("2024-01-31-05:00", "2024-01-31T10:30.5Z", "2024-01-31T10.5Z", "2024-01-31T10:00:00+02:99"),
        *("2024-01-31T10:00:00+05.5", "2024-01-31 10:00:00+00 BC", "31 Jan 2024 10:00:00 11:00:00"),
        *("2024-01-31T10:00:00.123456789#+02:00", "2024-01-31 10:00:00 0200", "2024-01-31T10:00:00Z" * 1000),
    ],
}


@pytest.mark.parametrize("problem", REFUSED)
async def test_text_that_names_no_one_instant_is_refused_even_with_a_zone(problem):
    for text in REFUSED[problem]:
        flow = Flow("test")
        flow.source(IterableSource([text]), time=EventTime(str, tz="UTC")).sink(ListSink())
        with pytest.raises(StepError, match=problem):
            await flow.run()


@pytest.mark.parametrize(
    ("stamp", "options", "expected"),
    [
        ("1700000000", {"unit": "s"}, 1_700_000_000_000),
        (" 1700000000.123 ", {"unit": "s"}, 1_700_000_000_123),
        ("1.7E9", {"unit": "s"}, 1_700_000_000_000),
        ("-1", {"unit": "us"}, -1),
        ("1701011200000", {"unit": "ms", "tz": "UTC"}, 1_701_011_200_000),
        ("1700000000999999999", {"unit": "ns"}, 1_700_000_000_999),
        ("2024-01-31 12:00:00.123 +02:00", {"unit": "s"}, TEN + 123),
        ("2024-01-31 10:00:00,999999999 UTC", {}, TEN + 999),
        ("2016-12-31T23:59:60.5Z", {}, 1_483_228_800_000 - 1),
        ("2024-01-30T24:00:00Z", {}, TEN - 10 * HOUR),
        ("2024-01-31 11:00:00", {"tz": "Europe/Paris"}, TEN),
        ("2024-01-31 10:00:00Z", {"tz": "Europe/Paris"}, TEN),
        ("Wed Jan 31 11:00:00 2024", {"tz": PARIS}, TEN),
        ("Wed, 31 Jan 2024 18:00:00 CST", {"tz": "Asia/Shanghai"}, TEN),
        ("2024-01-31 15:30:00 IST", {"tz": "Asia/Kolkata"}, TEN),
        ("2024-01-31", {"tz": PARIS}, TEN - 11 * HOUR),
        (date(2024, 1, 31), {"tz": timezone(timedelta(hours=-10))}, TEN),
        (datetime(2024, 1, 31, 11), {"tz": PARIS}, TEN),
        (np.datetime64("2024-01-31T10:00:00.001999999"), {"tz": UTC}, TEN + 1),
        (np.datetime64("2024-01-31"), {"tz": UTC, "format": "%d/%m/%Y"}, TEN - 10 * HOUR),
        (np.int64(TEN), {"unit": "ms"}, TEN),
        (pd.Timestamp("2024-01-31 11:00:00.001999999", tz="Europe/Paris"), {}, TEN + 1),
        (pd.Timestamp("2024-01-31 11:00:00"), {"tz": PARIS}, TEN),
        ("31/01/2024 11:00", {"format": "%d/%m/%Y %H:%M", "tz": PARIS}, TEN),
        ("01/31/24 12:00 PM +0200", {"format": "%m/%d/%y %I:%M %p %z", "tz": PARIS}, TEN),
        ("31.01.2024 10:00:00.001999999Z", {"format": "%d.%m.%Y %H:%M:%S.%fZ", "tz": PARIS}, TEN + 1),
        ("31.01.2024 10:00 UTC", {"format": "%d.%m.%Y %H:%M %Z", "tz": PARIS}, TEN),
        ("31/Jan/2024 EST 5 AM", {"format": "%d/%b/%Y %Z %I %p"}, TEN),
        ("20240131100000", {"format": "%Y%m%d%H%M%S", "tz": UTC}, TEN),
        (20240131100000, {"format": "%Y%m%d%H%M%S", "tz": UTC}, TEN),
        ("2024-31-01T10:00:00Z", {"format": "%Y-%d-%mT%H:%M:%S%z"}, TEN),
    ],
)
async def test_unit_tz_and_format_say_what_a_timestamp_leaves_open(stamp, options, expected):
    assert await outcome_of(stamp, **options) == expected


async def test_an_error_names_the_cause_and_the_fix():
    for stamp in ("2024-01-31 10:00:00", date(2024, 1, 31), np.datetime64("2024-01-31T10"), pd.Timestamp(2024, 1, 31)):
        assert "tz='Europe/Paris'" in await outcome_of(stamp)
    assert "tz=" in await outcome_of("31/01/2024", format="%d/%m/%Y")
    assert "format='%d/%m/%Y'" in await outcome_of("2024-01-31T10:00:00Z", format="%d/%m/%Y")
    for stamp in (pd.NaT, pd.NA, np.datetime64("NaT", "ns")):
        assert "no timestamp" in await outcome_of(stamp)
    unset = ["0001-01-01T00:00:00Z", "0001-01-01T00:00:00", "0001-01-01 00:00:00 +0000 UTC", "0000-00-00 00:00:00"]
    for stamp in (*unset, "0001-01-01T00:00:00+01:00", "Mon Jan 1 00:00:00 UTC 0001", datetime.min, -62135596800):
        assert "never set, as Go's zero time" in await outcome_of(stamp, unit="s", tz=PARIS)
    for stamp in ("9999-12-31T23:59:59Z", date.max):
        assert "may stand for 'never'" in await outcome_of(stamp, unit="s", tz=PARIS)
    assert "check EventTime's unit" in await outcome_of(str(TEN), unit="s")


async def test_a_repeated_hour_is_its_first_pass_and_a_skipped_one_moves_forward():
    def utc(text):
        return ms_of(f"{text}Z")

    assert await outcome_of("2024-10-27 02:30:00", tz=PARIS) == utc("2024-10-27T00:30")
    assert await outcome_of("2024-10-27 02:30:00 CET", tz=PARIS) == utc("2024-10-27T01:30")
    assert await outcome_of("2024-11-03 01:30:00 CST", tz="America/Chicago") == utc("2024-11-03T07:30")
    assert await outcome_of(datetime(2024, 10, 27, 2, 30, fold=1), tz=PARIS) == utc("2024-10-27T01:30")
    assert await outcome_of("2024-03-31 02:30:00", tz=PARIS) == utc("2024-03-31T01:30")


@pytest.mark.parametrize("name", ["Europe/Paris", "America/Havana", "Australia/Lord_Howe", "Pacific/Apia"])
def test_any_kind_of_zone_places_readings_as_zoneinfo_does(name):
    zone, other = ZoneInfo(name), dateutil_zones.gettz(name)
    days = [datetime(2011, 1, 1) + timedelta(day) for day in range(366)]
    changes = [day for day in days if zone.utcoffset(day) != zone.utcoffset(day + timedelta(1))]
    assert changes
    for reading in (day + timedelta(minutes=15 * step) for day in changes for step in range(-8, 200)):
        for each in (reading, reading.replace(fold=1)):
            assert in_zone(each, zone).utcoffset() == in_zone(each, other).utcoffset() == zone.utcoffset(each)


def test_an_abbreviation_that_is_taken_has_one_offset_in_the_time_zone_database():
    seen = {}
    for zone in map(ZoneInfo, available_timezones()):
        for moment in (datetime(year, month, 15, tzinfo=zone) for year in (2015, 2020, 2025) for month in (1, 7)):
            seen.setdefault(moment.tzname(), set()).add(moment.utcoffset() / timedelta(hours=1))
    assert {name: seen[name] for name in HOURS_BY_ABBREVIATION} == {n: {h} for n, h in HOURS_BY_ABBREVIATION.items()}


@pytest.mark.parametrize(
    "format", ["%H:%M", "%b %d %X", "yyyy-MM-dd", "%Y-%M-%d", "%Y-%m-%d %H:%m", "%Y%m%d %I:%M", "%Y%m%d %H %p", "%s", 5]
)
def test_a_format_that_would_misread_is_refused_when_the_flow_is_built(format):
    with pytest.raises(FlowError, match="EventTime's format"):
        EventTime("ts", format=format)


@pytest.mark.parametrize("tz", ["Paris", "Europe", "", 2])
def test_an_unknown_zone_is_refused_when_the_flow_is_built(tz):
    with pytest.raises(FlowError, match="EventTime's tz"):
        EventTime("ts", tz=tz)


@pytest.mark.parametrize(
    ("selector", "good", "tombstone"),
    [
        ("ts", {"ts": 1}, None),
        (0, (1,), None),
        (lambda record: record["ts"], {"ts": 1}, None),
        (lambda r: r.value["ts"], SimpleNamespace(value={"ts": 1}), KafkaRecord(None, b"k", [], "t", 0, 0, 1, True)),
    ],
)
async def test_a_tombstone_is_called_one(selector, good, tombstone):
    flow = Flow("test")
    flow.source(IterableSource([good, tombstone]), time=EventTime(selector, unit="s")).sink(ListSink())
    with pytest.raises(StepError, match=r"is a tombstone.*EventTime\(\).*on_error='skip'"):
        await flow.run()


async def test_a_function_may_give_a_tombstone_a_time():
    flow = Flow("test")
    out, _ = counted(flow.source(IterableSource([None]), time=EventTime(lambda record: record or 0, unit="s")))
    await flow.run()
    assert out == [(0, 1)]
