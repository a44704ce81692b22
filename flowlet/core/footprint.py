"""How much memory objects take."""

import gc
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from sys import getsizeof
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

_FLAT = frozenset({str, bytes, int, float, bool, type(None)})
_PLAIN = _FLAT | {dict, list, tuple, set}
_CODE = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType)
_HAVE_GC = 1 << 14
_DEEPEST = 16
# Each sample doubles the work below it.
_DEEPEST_SAMPLED = 6
# What the allocator adds to an object, on average.
_PADDING = 6
# No container spends fewer bytes on each of its parts.
_POINTER = 8
# A sample has two halves of at least so many parts.
_FEWEST_PARTS = 8
_GOLDEN_RATIO = 0.6180339887


def footprint(objects: list[Any], effort: int, seen: set[int], depth: int = _DEEPEST) -> float:
    """The bytes of the objects and of all that they hold, apart from those whose ids are in `seen`, which it adds to.

    It takes a level at a time, in C. Where a level has more than `effort` objects, a sample stands for them.
    """
    total = 0.0
    for deeper in range(depth - 1, -1, -1):
        if len(objects) > effort:
            return total + _from_sample(objects, len(objects), effort, seen, deeper)
        fresh = dict(zip(map(id, objects), objects))
        for known in seen.intersection(fresh):
            del fresh[known]
        seen.update(fresh)
        objects = list(fresh.values())
        kinds = set(map(type, objects))
        if kinds <= _PLAIN:
            sizes = list(map(getsizeof, objects))
        else:
            objects = [each for each in objects if not issubclass(type(each), _CODE)]
            sizes = list(map(_own_bytes, objects))
        total += sum(sizes) + _PADDING * len(sizes)
        if kinds <= _FLAT or not objects:
            break
        # Listing all the parts of a long container would take as long as it is.
        longest = _POINTER * max(effort, 128)
        if max(sizes) > longest:
            long = [each for each, size in zip(objects, sizes) if size > longest and type(each) not in _FLAT]
            total += sum(_from_sample(*_parts(each, effort), effort // len(long), seen, deeper) for each in long)
            objects = [each for each, size in zip(objects, sizes) if size <= longest]
        objects = gc.get_referents(*objects) + _hidden_parts(objects, kinds - _PLAIN)
    return total


def extrapolate(sample: Sequence[float], count: float) -> float:
    """The sum of `count` sizes. The sample's largest may be the only one of its kind, so it counts once."""
    if len(sample) < 2:
        return sum(sample) * count
    largest = max(sample)
    return largest + (sum(sample) - largest) / (len(sample) - 1) * (count - 1)


def spread(count: int, among: int, start: int = 0) -> list[int]:
    """Indices that do not fall into step with a pattern. Another `start` gives others."""
    return [int(turn * _GOLDEN_RATIO % 1 * among) for turn in range(start, start + count)]


def _from_sample(parts: Sequence[Any], count: int, effort: int, seen: set[int], depth: int) -> float:
    effort = max(effort, 2 * _FEWEST_PARTS)
    if count <= effort:
        return footprint(list(parts), effort, seen, depth)
    half = max(effort // 8, _FEWEST_PARTS)
    sample = [parts[index] for index in spread(2 * half, len(parts))]
    sizes = [
        footprint(some, max(effort // 2, half), seen, min(depth, _DEEPEST_SAMPLED))
        for some in (sample[:half], sample[half:])
    ]
    return extrapolate(sizes, count / half)


def _parts(value: Any, most: int) -> tuple[Sequence[Any], int]:
    """Some of its parts, and how many it has. Asks the built-in type, so that no method of the user's runs."""
    if type(value) is list or type(value) is tuple:
        return value, len(value)
    parts: Iterable[Any]
    if issubclass(type(value), dict):
        parts, count = chain.from_iterable(dict.items(value)), 2 * dict.__len__(value)
    elif kind := next((kind for kind in (list, tuple, set, frozenset, deque) if issubclass(type(value), kind)), None):
        parts, count = kind.__iter__(value), kind.__len__(value)
    else:
        return (), 0  # Its own size is large, so it reports what it holds, as an array does.
    return list(islice(parts, max(most, 2 * _FEWEST_PARTS))), count


def _hidden_parts(objects: list[Any], kinds: set[type]) -> list[Any]:
    """The collector cannot list the fields of a Struct with `gc=False`."""
    hidden = {kind for kind in kinds if not kind.__flags__ & _HAVE_GC and hasattr(kind, "__struct_fields__")}
    structs = [each for each in objects if type(each) in hidden] if hidden else []
    return [getattr(each, name, None) for each in structs for name in each.__struct_fields__]


def _own_bytes(value: Any) -> int:
    try:
        # A view of an array keeps memory alive that it does not own.
        return max(getsizeof(value), int(value.nbytes)) if hasattr(type(value), "nbytes") else getsizeof(value)
    except Exception:  # Measuring must not fail a job.
        return 0
