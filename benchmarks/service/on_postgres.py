"""The service's store in PostgreSQL: one prepared statement, and so one round trip and one commit, for each request."""

import os
from contextlib import asynccontextmanager

import asyncpg

from benchmarks.service.events import plain

# An index on the amount would cost every update more than it saves the top ten of a thousand rows.
SCHEMA = """
drop table if exists ids, totals, meters, last, hours;
create table ids (id text primary key, seen timestamptz not null default now());
create table totals (customer text primary key, events bigint, amount numeric) with (fillfactor = 50);
create table meters (customer text, meter text, amount numeric, primary key (customer, meter)) with (fillfactor = 50);
create table last (customer text primary key, id text, meter text, amount numeric, at timestamptz)
    with (fillfactor = 50);
create table hours (customer text, hour timestamptz, amount numeric, primary key (customer, hour))
    with (fillfactor = 50);
"""
# Rows are locked in one order, against deadlocks.
_ADD = """
with sent as (
    select distinct on (id) * from unnest($1::text[], $2::text[], $3::text[], $4::numeric[], $5::timestamptz[])
        as sent (id, customer, meter, amount, at)
), unseen as (
    insert into ids select id from sent order by id on conflict do nothing returning id
), new as (
    select * from sent join unseen using (id)
), to_meters as (
    insert into meters select customer, meter, sum(amount) from new group by 1, 2 order by 1, 2
    on conflict (customer, meter) do update set amount = meters.amount + excluded.amount
), to_last as (
    insert into last select distinct on (customer) customer, id, meter, amount, at from new order by customer, at desc
    on conflict (customer) do update set id = excluded.id, meter = excluded.meter, amount = excluded.amount,
        at = excluded.at where excluded.at >= last.at
), to_hours as (
    insert into hours select customer, date_trunc('hour', at, 'UTC'), sum(amount) from new group by 1, 2 order by 1, 2
    on conflict (customer, hour) do update set amount = hours.amount + excluded.amount
)
insert into totals select customer, count(*), sum(amount) from new group by 1 order by 1
on conflict (customer) do update set events = totals.events + excluded.events, amount = totals.amount + excluded.amount
"""
# For one event, whose plan needs no sorting.
_ADD_ONE = """
with new as (
    insert into ids values ($1) on conflict do nothing returning id
), to_meters as (
    insert into meters select $2, $3, $4 from new
    on conflict (customer, meter) do update set amount = meters.amount + excluded.amount
), to_last as (
    insert into last select $2, $1, $3, $4, $5 from new
    on conflict (customer) do update set id = excluded.id, meter = excluded.meter, amount = excluded.amount,
        at = excluded.at where excluded.at >= last.at
), to_hours as (
    insert into hours select $2, date_trunc('hour', $5::timestamptz, 'UTC'), $4 from new
    on conflict (customer, hour) do update set amount = hours.amount + excluded.amount
)
insert into totals select $2::text, 1, $4::numeric from new
on conflict (customer) do update set events = totals.events + 1, amount = totals.amount + excluded.amount
"""
_DUMP = {
    "totals": "select * from totals",
    "meters": "select * from meters",
    "last": "select customer, id from last",
    "hours": "select customer, (extract(epoch from hour) * 1000)::bigint, amount from hours",
    "top": "select customer, amount from totals order by amount desc limit 10",
}


async def _leave_as_it_is(connection):
    """The pool would otherwise reset a connection after each request, with a round trip."""


class Store:
    @asynccontextmanager
    async def open(self):
        size, settings = int(os.environ["SERVICE_POOL"]), {"plan_cache_mode": "force_generic_plan", "jit": "off"}
        options = {"min_size": size, "max_size": size, "reset": _leave_as_it_is, "server_settings": settings}
        async with asyncpg.create_pool(os.environ["SERVICE_DSN"], **options) as self._pool:
            yield

    async def add(self, events):
        rows = [(event.id, event.customer, event.meter, event.amount, event.at) for event in events]
        await (self._pool.execute(_ADD_ONE, *rows[0]) if len(rows) == 1 else self._pool.execute(_ADD, *zip(*rows)))

    async def total(self, customer):
        return await self._pool.fetchrow("select events, amount from totals where customer = $1", customer)

    async def top(self):
        return await self._pool.fetch("select * from totals order by amount desc limit 10")

    async def dump(self):
        return plain({name: await self._pool.fetch(query) for name, query in _DUMP.items()})
