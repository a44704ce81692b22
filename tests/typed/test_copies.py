"""The copies that joins and tables make of records."""

import gc
import sys

import msgspec
import pytest

from flowlet import StateError, WindowResult
from flowlet.agg.reduce import private_copy
from flowlet.operators.joins.frozen import Freezer
from flowlet.state import codec
from tests.typed.test_state import Cents


class Flat(msgspec.Struct):
    a: int
    b: object = "b"


class Counted(msgspec.Struct):
    copies: int

    def __reduce__(self):
        return Counted, (self.copies + 1,)


def after_restart(frozen):
    return Freezer("join").thaw(codec.decode(codec.dumps(frozen), "join"))


@pytest.mark.parametrize("record", [Flat(1), Cents(price=2), WindowResult("k", 3, 0, 10, "late")])
def test_a_flat_record_waits_unseen_by_the_collector_and_each_copy_is_its_own(record):
    freezer = Freezer("join")
    frozen = freezer.freeze(record)
    copies = [freezer.thaw(frozen), freezer.thaw(frozen), after_restart(frozen), private_copy(record)]
    assert copies == [record] * 4
    assert len({id(each) for each in (record, *copies)}) == 5
    for _ in range(3):  # A collection lets go of one level of tuples.
        gc.collect()
    assert not gc.is_tracked(frozen)


@pytest.mark.parametrize("copy", [private_copy, lambda record: after_restart(Freezer("join").freeze(record))])
def test_what_a_struct_holds_is_copied_and_its_own_hooks_are_used(copy):
    record = Flat(1, [])
    copy(record).b.append(1)
    assert record.b == []
    assert copy(Counted(0)) == Counted(1)


def test_a_waiting_struct_is_fitted_to_its_changed_class(monkeypatch):
    frozen = Freezer("join").freeze(Flat(1))

    def change_to(*fields):
        monkeypatch.setattr(sys.modules[__name__], "Flat", msgspec.defstruct("Flat", fields, module=__name__))

    change_to("b", "a", ("c", int, 3))
    assert after_restart(frozen) == Flat(a=1, b="b", c=3)
    change_to("a", "renamed")
    with pytest.raises(StateError, match=r"step 'join'.*Flat was stored with the fields \('a', 'b'\)"):
        after_restart(frozen)
