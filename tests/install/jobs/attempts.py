"""Runs each of its arguments as a program, and prints what they raise."""

import json
import sys

import flowlet

raised = {}
for program in sys.argv[1:]:
    try:
        exec(program, {})
    except Exception as error:
        catchable = isinstance(error, ImportError) and isinstance(error, flowlet.FlowletError)
        raised[program] = {"message": str(error), "catchable": catchable}
print(json.dumps(raised))
