"""What it costs just to collect the table's raw material from Python, and do nothing with it.

It logs each call, takes each module's first shapes and parameter sizes, reads Kineto's events and
makes a blank DataFrame. It knows no threads, names or callers, and attributes nothing.
"""

import struct
import time
from contextlib import ExitStack

import numpy as np
import pandas as pd
from torch import nn

from nbprof import schema
from nbprof.capture._torch.hooks import replace
from nbprof.capture._torch.kineto import Allocation, Kineto
from nbprof.capture._torch.state import next_seq
from nbprof.capture.shapes import sketch


def floor(run, memory=True, ops=False):
    """Seconds of the run, and from before it until the blank table exists."""
    log, seen, now, pack = bytearray(), {}, time.perf_counter, struct.Struct("qddqq").pack

    def logged(module, /, *args, **kwargs):
        nonlocal log
        key, start, seq = id(module), now(), next_seq()
        output = module._call_impl(*args, **kwargs)
        log += pack(key, start, now(), seq, next_seq())
        if key not in seen:
            sizes = [(p.numel(), p.nbytes) for p in module._parameters.values() if p is not None]
            seen[key] = sizes, sketch(args, kwargs), sketch(output)
        return output

    began = now()
    kineto = Kineto(memory=memory, ops=ops, gpu=False)
    with ExitStack() as undo:
        replace(undo, nn.Module, "_compiled_call_impl", logged)
        kineto.start()
        start = now()
        run()
        body = now() - start
        read(kineto.stop().experimental_event_tree(), ops)
    blank = {str: np.full(len(seen), "", object), int: np.zeros(len(seen), int)}
    blank[float] = np.zeros(len(seen))
    pd.DataFrame({name: blank[kind] for name, kind in schema.TABLE.items()}, copy=False)
    return body, now() - began


def read(events, ops):
    for event in events:
        is_operator = ops and event.name != "[memory]"
        if not is_operator and type(fields := event.extra_fields) is Allocation:
            _ = event.start_time_ns, fields.alloc_size, fields.ptr
        else:
            _ = event.start_time_ns, event.end_time_ns
            read(event.children, ops)
