"""Imports every module, and prints what those lack that cannot be imported."""

import json
from importlib import import_module
from importlib.metadata import files

import flowlet

lacking = {}
for path in files("flowlet-dataflow"):
    if path.suffix == ".py" and path.stem != "__main__":
        name = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
        try:
            import_module(name)
        except ImportError as error:
            lacking[name] = {"module": error.name, "explained": isinstance(error, flowlet.FlowletError)}
print(json.dumps(lacking))
