"""The simulator catches faults that are put into the engine on purpose."""

import pytest

from flowlet import CheckpointError
from flowlet.checkpoint.coordinator import Coordinator
from flowlet.checkpoint.pending import PendingCheckpoint
from flowlet.delivery.committer import Committer, _Transaction
from flowlet.delivery.delivery import Acknowledger
from flowlet.job.supervisor import Supervisor
from flowlet.operators.assign_time import StampIngestionTime
from flowlet.operators.asynchronous.map_async import MapAsync
from flowlet.remote import layout, start
from flowlet.remote.contents import survey
from flowlet.remote.log import RemoteLog
from flowlet.remote.store import RemoteStore
from flowlet.runtime.barriers import BarrierAligner
from flowlet.runtime.channel import Channel
from flowlet.runtime.input_log import InputLog
from flowlet.runtime.reader import Reader
from flowlet.runtime.task import Task
from flowlet.state.journal import Journal
from flowlet.state.keyed import KeyedState
from flowlet.state.table import StateTable
from flowlet.store.lmdb_store import LmdbStore

from . import cluster_faults
from .simulator import CLUSTERS, SeedFailed, simulate

# Each is given the method that it replaces, and then that method's arguments.


def dropped_in_flight_batch(encode, pending, name, channel):
    return encode(pending, name, channel._replace(elements=channel.elements[1:]))


def lost_deletion(append, journal, changes, deleted):
    return iter(())


def early_commit(seal, committer, checkpoint):
    seal(committer, checkpoint)
    committer.outbox.release(checkpoint)
    committer._execution.conditions.notify()


def position_ahead_of_its_batch(snapshot, reader):
    taken = snapshot(reader)
    return taken._replace(positions={split: position + 1 for split, position in taken.positions.items()})


def republished_output(is_published, transaction, marker):
    return False


async def changes_forgotten_by_a_failed_write(write, store, changes):
    try:
        await write(store, changes)
    except CheckpointError:
        changes.reset()
        raise


def early_acknowledgement(seal, acknowledger, checkpoint, positions):
    seal(acknowledger, checkpoint, positions)
    acknowledger.release(checkpoint)
    acknowledger._conditions.notify()


def lost_wake_up(consume, channel, batch, records):
    channel.wake_senders = []
    consume(channel, batch, records)


def running_calls_not_stored(held, operator):
    return []


def watermark_overtakes_calls(pass_watermark, operator):
    operator.outputs.advance(operator.watermark)


def barriers_not_aligned(expect, aligner, inputs, aligned):
    expect(aligner, inputs, aligned=False)


def firing_starts_over_after_a_crash(resume, state, scans):
    pass


def deleted_entry_comes_back_from_disk(delete, table, key):
    delete(table, key)
    table.tombstones.discard(key)


def downtime_overtakes_recovered_records(hold, task, at_ms):
    pass


def stamped_at_the_restart(time_of, stamp, batch):
    return time_of(stamp, None)


def extension_lacks_a_batch(take, log):
    return take(log)[1:]


async def release_before_upload(write, coordinator, pending, attempt):
    manifest = await write(coordinator, pending, attempt)
    if manifest is not None:
        coordinator._delivery.release(up_to=pending.id)
        coordinator._execution.conditions.notify()
    return manifest


async def claims_get_collected(collect, log):
    await collect(log)
    keys = await log._bucket.sizes(layout.LOG)
    await log._bucket.delete([key for key in keys if layout.number_in(key) <= log.last.base.number])


async def no_listing_after_a_claim(claim, found):
    found.log.claims.add(number := (await claim(found)).log.last)
    found.sizes |= dict.fromkeys(map(layout.entry_key, range(found.last_segment + 1, number + 1)), len(layout.CLAIM))
    return found


async def claim_in_a_collected_place_counts(claim, found):
    number = found.log.last + 1
    while not await found.bucket.create(layout.entry_key(number), layout.CLAIM):
        number += 1
    claimed = await survey(found.bucket)
    return await claim(claimed) if claimed.log.last in claimed.log.claims - {number} else claimed


async def own_try_taken_for_another_owner(settle, log):
    if log._in_doubt is not None and await log._bucket.get(layout.entry_key(log.end + 1)) is not None:
        raise log._fenced()
    await settle(log)


async def segment_in_doubt_forgotten(settle, log):
    try:
        await settle(log)
    finally:
        log._in_doubt = None


async def restart_without_upload(upload, supervisor, store):
    pass


async def start_without_upload(resume, store):
    store.upload = store.require_owner
    await resume(store)
    del store.upload


def deletions_not_uploaded(encode, cleared, values):
    return encode(cleared, {address: value for address, value in values.items() if value is not None})


CAUGHT_SOON = [
    (PendingCheckpoint, "_encode_channel", dropped_in_flight_batch),
    (Committer, "seal", early_commit),
    (Reader, "snapshot", position_ahead_of_its_batch),
    (_Transaction, "is_published", republished_output),
    (LmdbStore, "write", changes_forgotten_by_a_failed_write),
    (Acknowledger, "seal", early_acknowledgement),
    (MapAsync, "unfinished", running_calls_not_stored),
    (MapAsync, "_pass_watermark", watermark_overtakes_calls),
]
CAUGHT_SLOWLY = [
    (Channel, "consume", lost_wake_up),
    (Journal, "append_deletions", lost_deletion),
    (InputLog, "take", extension_lacks_a_batch),
    (Task, "hold_clock", downtime_overtakes_recovered_records),
    (StampIngestionTime, "_time_of", stamped_at_the_restart),
    (BarrierAligner, "expect", barriers_not_aligned),
    (KeyedState, "resume_scans", firing_starts_over_after_a_crash),
    (StateTable, "delete", deleted_entry_comes_back_from_disk),
]
REMOTE_CAUGHT_SOON = [
    (Coordinator, "_write", release_before_upload),
    (RemoteLog, "collect", claims_get_collected),
    (layout, "encode_changes", deletions_not_uploaded),
]
REMOTE_CAUGHT_SLOWLY = [
    (RemoteLog, "settle", own_try_taken_for_another_owner),
    (start, "claim", no_listing_after_a_claim),
    (start, "claim", claim_in_a_collected_place_counts),
    (RemoteLog, "settle", segment_in_doubt_forgotten),
    (Supervisor, "_upload_before_restart", restart_without_upload),
    (RemoteStore, "resume", start_without_upload),
]


_ALONE, _WITH_REMOTE, _CLUSTERS = range(0, 4000, 2), range(1, 4000, 2), range(CLUSTERS, CLUSTERS + 4000)


def cases(faults, seeds, marks=()):
    return [pytest.param(*case, seeds, id=case[-1].__name__, marks=marks) for case in faults]


@pytest.mark.parametrize(
    ("owner", "method", "fault", "seeds"),
    [
        *cases(CAUGHT_SOON, _ALONE),
        *cases(CAUGHT_SLOWLY, _ALONE, marks=pytest.mark.soak),
        *cases(REMOTE_CAUGHT_SOON, _WITH_REMOTE),
        *cases(REMOTE_CAUGHT_SLOWLY, _WITH_REMOTE, marks=pytest.mark.soak),
        *cases(cluster_faults.CAUGHT_SOON, _CLUSTERS),
        *cases(cluster_faults.CAUGHT_SLOWLY, _CLUSTERS, marks=pytest.mark.soak),
    ],
)
def test_a_seed_catches_the_fault_and_passes_without_it(owner, method, fault, seeds, monkeypatch):
    sound = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **options: fault(sound, *args, **options))
    with pytest.raises(SeedFailed) as caught:
        for seed in seeds:
            simulate(seed)
    assert f"python -m tests.simulation {seed} --trace" in str(caught.value)
    monkeypatch.undo()
    simulate(seed)
