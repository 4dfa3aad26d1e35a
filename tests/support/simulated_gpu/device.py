"""The simulated device: one stream and a caching allocator, with the true counts of both."""

import itertools
import threading
import time
from collections import defaultdict

BLOCK = 512


class Device:
    def __init__(self, tracer):
        self._tracer = tracer
        self._correlations, self._addresses = itertools.count(1), itertools.count(1)
        self._cache = defaultdict(list)
        self._traced = False
        #: The Unix time, in nanoseconds, at which the work queued so far ends.
        self.free_at = 0
        self.allocated = self.peak = self.allocations = 0
        self.initialised = False
        self.reset()

    def reset(self):
        """Take away the staged faults, and forget the counts."""
        #: The name and nanoseconds of all work that was launched, and the tracer's sessions.
        self.launched, self.sessions = [], 0
        #: Each session loses this many first kernels, as CUPTI's can.
        self.loses_first = 0
        self._to_lose = 0
        self.reports_blocks = True
        #: What each thread's next matrix product takes for good, as cuBLAS's first does.
        self.workspace_bytes = 0
        self._has_workspace = set()
        #: Cleared, it keeps the device busy, as a receive that waits for its peer does.
        self.peer_has_sent = threading.Event()
        self.peer_has_sent.set()
        self.peak = self.allocated

    def begin_session(self, traced):
        self.sessions += 1
        self._traced, self._to_lose = traced, self.loses_first

    def call(self, name, wait=None):
        """A call of the runtime. It lasts until `wait` returns, and for a few microseconds."""
        start, correlation = time.time_ns(), next(self._correlations)
        if wait:
            wait()
        while (end := time.time_ns()) < start + 3_000:
            pass
        if self._traced:
            self._tracer.report_call(name.encode(), start, end, correlation)
        return correlation

    def launch(self, name="kernel", ns=1_000, call="cudaLaunchKernel", lost=False, wait=None):
        """Queue work, which runs after all that was queued before."""
        correlation = self.call(call, wait)
        start = max(time.time_ns(), self.free_at)
        self.free_at = start + ns
        self.launched.append((name, ns))
        self._to_lose -= 1
        if self._traced and self._to_lose < 0 and not lost:
            self._tracer.report_work(name.encode(), start, start + ns, correlation)

    def drain(self):
        self.peer_has_sent.wait()
        while (left := self.free_at + 5_000 - time.time_ns()) > 0:
            time.sleep(left / 1e9)

    def allocate(self, size):
        """Returns the block, as its address and its rounded size."""
        size = -(-size // BLOCK) * BLOCK
        address = self._cache[size].pop() if self._cache[size] else next(self._addresses) << 32
        self.allocations += 1
        self._change(address, size)
        return address, size

    def release(self, address, size):
        self._change(address, -size)
        self._cache[size].append(address)

    def take_workspace(self):
        if self.workspace_bytes and threading.get_ident() not in self._has_workspace:
            self._has_workspace.add(threading.get_ident())
            self.allocate(self.workspace_bytes)

    def _change(self, address, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        if self.reports_blocks:
            self._tracer.report_block(address, size)
