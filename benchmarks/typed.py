"""The workloads, the plain loops and the Nexmark queries on Structs.

Each is the module for dicts with `bid["price"]` turned into `bid.price`, so the two forms cannot drift apart.
"""

import ast
import inspect
from functools import partial
from types import ModuleType

import msgspec

from benchmarks import flows as flows_on_dicts
from benchmarks import plain as plain_on_dicts
from benchmarks.nexmark import queries as queries_on_dicts
from flowlet.connectors.files import JsonLinesSource


class Bid(msgspec.Struct, gc=False):
    auction: int
    bidder: int
    price: int
    channel: str
    ts: int


class Event(msgspec.Struct, gc=False):
    """A person, an auction or a bid of Nexmark."""

    kind: str
    ts: int
    auction: int = 0
    bidder: int = 0
    price: int = 0
    id: int = 0
    seller: int = 0
    category: int = 0
    expires: int = 0
    name: str = ""
    city: str = ""
    state: str = ""


class _KeysToAttributes(ast.NodeTransformer):
    def visit_Subscript(self, node):
        self.generic_visit(node)
        if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
            return ast.copy_location(ast.Attribute(node.value, node.slice.value, node.ctx), node)
        return node


def _with_attributes(module, **replaced):
    changed = ModuleType(module.__name__)
    exec(
        compile(_KeysToAttributes().visit(ast.parse(inspect.getsource(module))), module.__file__, "exec"), vars(changed)
    )
    vars(changed).update(replaced)
    return changed


def _blocks(path):
    decode = msgspec.json.Decoder(Bid).decode_lines
    with open(path, "rb") as file:
        while block := file.read(plain_on_dicts.BLOCK_BYTES):
            yield decode(block + file.readline())


flows = _with_attributes(flows_on_dicts, JsonLinesSource=partial(JsonLinesSource, type=Bid))
plain = _with_attributes(plain_on_dicts, blocks=_blocks)
queries = _with_attributes(queries_on_dicts)


def run(job, path, rows=None):
    if job.startswith("q"):
        return flows.run(*queries.job(job, JsonLinesSource(path, type=Event), rows))
    return getattr(flows, job)(path, rows)


def run_plain(job, path, rows=None):
    return getattr(plain, job)(path, rows)
