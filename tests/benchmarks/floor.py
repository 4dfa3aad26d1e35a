"""What Kineto alone costs: no profiler that takes its events from there can cost less.

It starts Kineto as nbprof does, reads the fewest fields that place each event, and makes a blank
DataFrame. It sees no modules and attributes nothing.
"""

import time

import numpy as np
import pandas as pd

from nbprof import schema
from nbprof.capture.kineto.control import Allocation, Kineto


def floor(run, memory=True, ops=False):
    """Seconds of the run, and from before it until the blank table exists."""
    began = time.perf_counter()
    kineto = Kineto(memory=memory, ops=ops, gpu=False)
    kineto.start()
    start = time.perf_counter()
    run()
    body = time.perf_counter() - start
    read(kineto.stop().experimental_event_tree(), ops)
    pd.DataFrame(np.zeros((1, len(schema.TABLE))), columns=list(schema.TABLE))
    return body, time.perf_counter() - began


def read(events, ops):
    for event in events:
        is_operator = ops and event.name != "[memory]"
        if not is_operator and type(fields := event.extra_fields) is Allocation:
            _ = event.start_time_ns, fields.alloc_size, fields.ptr
        else:
            _ = event.start_time_ns, event.end_time_ns
            read(event.children, ops)
