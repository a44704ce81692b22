"""Steps that look at one record, or one batch, and remember nothing."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.errors import FlowError, brief
from flowlet.core.frame import Frame
from flowlet.core.frames import refuse_frame
from flowlet.core.selectors import Selector
from flowlet.core.typevars import K

from .base import Context, Operator
from .guard import last_index


class Forward(Operator):
    """A union: the task in front of it has done the merging."""

    def process(self, batch: Batch, port: int) -> None:
        self.outputs.emit(batch)


class Selecting(Operator):
    """Calls one function of the user's for each record."""

    def __init__(self, context: Context, selector: Selector) -> None:
        super().__init__(context)
        self._selector = selector


class Map(Selecting):
    def process(self, batch: Batch, port: int) -> None:
        batch, results = self.guard.select(self._selector, batch)
        self.outputs.emit(batch.with_values(results))


class Filter(Selecting):
    def process(self, batch: Batch, port: int) -> None:
        if isinstance(batch, Frame):
            self.outputs.emit(self._kept_of(batch))
            return
        keep, values = self._selector.get, batch.values
        bare = batch.timestamps is None and batch.keys is None
        kept: list[Any] = []
        mask: list[bool] = []
        remaining = iter(values)
        while True:
            try:
                if bare and self.guard.on_error == "fail":  # As in `Guard.apply`.
                    kept = [value for value in remaining if keep(value)]
                elif self.guard.on_error == "fail":
                    mask = [True if keep(value) else False for value in remaining]  # noqa: SIM210 (bool() is a call)
                elif bare:
                    for value in remaining:
                        if keep(value):
                            kept.append(value)
                else:
                    for value in remaining:
                        mask.append(bool(keep(value)))
                break
            except Exception as error:
                mask.append(False)
                self.guard.reject(values[last_index(values, remaining)], error)
        self.outputs.emit(Batch(kept) if bare else batch.select(mask))

    def _kept_of(self, frame: Frame) -> Frame:
        column, keep = frame.column(self._selector.path), self._selector.get
        if column is not None and column.dtype.to_python() is bool:
            return frame.select(column)
        read, verdicts = self.guard.apply(lambda row: bool(keep(row)), frame.numbered_rows())
        return frame.pick(read.select(verdicts).keys)


class FlatMap(Selecting):
    """One record's expansion is atomic: if it fails halfway, none of it is emitted."""

    def process(self, batch: Batch, port: int) -> None:
        expand = self._selector.get
        results: list[Any] = []
        parents: list[int] = []
        remaining = enumerate(batch.values)
        checked: set[type] = {list}
        while True:
            try:
                for index, value in remaining:
                    if type(items := expand(value)) not in checked:
                        refuse_frame(items, "flat_map", "return {}")
                        checked.add(type(items))
                    results.extend(items)
                    parents += [index] * (len(results) - len(parents))
                break
            except Exception as error:
                del results[len(parents) :]
                self.guard.reject(value, error)
        bare = batch.timestamps is None and batch.keys is None
        self.outputs.emit(Batch(results) if bare else batch.pick(parents).with_values(results))


class MapBatch(Operator):
    def __init__(self, context: Context, fn: Callable[[list[Any]], Iterable[Any]]) -> None:
        super().__init__(context)
        self._fn = fn

    def process(self, batch: Batch, port: int) -> None:
        try:
            refuse_frame(returned := self._fn(batch.values.copy()), "map_batch", "return {}")
            results = list(returned)
            if len(results) != len(batch):
                raise ValueError(
                    f"map_batch's function returned {len(results)} results for {len(batch)} records: "
                    "return one for each, and use filter or flat_map to change their number"
                )
        except Exception as error:
            self.guard.reject_all(batch.values, error)
        else:
            self.outputs.emit(batch.with_values(results))


def branch_port(name: object) -> str:
    return f"branch {name}"


def branch_names(names: Iterable[K]) -> list[K]:
    with suppress(TypeError):
        branches = [] if isinstance(names, str) else list(names)
        # Names must differ as values, and also as the text that channels are stored under.
        if 0 < len(branches) == len(set(branches)) == len(set(map(branch_port, branches))):
            return branches
    raise FlowError(f"split needs a list of distinct names, not {brief(names)}")


class Split(Selecting):
    def __init__(self, context: Context, selector: Selector, names: Sequence[Any]) -> None:
        super().__init__(context, selector)
        self._ports = {name: branch_port(name) for name in names}

    def process(self, batch: Batch, port: int) -> None:
        batch, names = self.guard.select(self._selector, batch)
        batch, ports = self.guard.apply(self._port_of, batch, names)
        for chosen in dict.fromkeys(ports):
            self.outputs.emit(batch.select([each is chosen for each in ports]), chosen)

    def _port_of(self, name: Any) -> str:
        try:
            return self._ports[name]
        except KeyError:
            raise ValueError(f"{brief(name)} is not one of split's names, {list(self._ports)}") from None
