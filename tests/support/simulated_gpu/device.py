"""The simulated device: one stream and a caching allocator, with the true counts of both."""

import itertools
import math
import threading
from collections import deque
from time import sleep, time_ns

from tests.support.simulated_gpu.reserve import Reserve, Segments

BLOCK = 512


def _sleep_until(unix_ns):
    while (left := unix_ns - time_ns()) > 0:
        sleep(left / 1e9)


class Device:
    def __init__(self, tracer):
        self._tracer = tracer
        self._correlations, self._addresses = itertools.count(1), itertools.count(1)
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
        #: A launch blocks while this many commands are pending. CUPTI says so from CUDA 12.4.
        self.queue_size, self.reports_full_queue = None, True
        self._pending_ends = deque()
        #: Set, it makes every call raise, as after a device-side assert.
        self.failed = False
        #: Other names for the runtime's calls and the copies, by CUDA's.
        self.names = {}
        #: An allocation that would take the level past this raises.
        self.capacity = math.inf
        self.reserve = Reserve(self.allocated)
        self.cache_bytes = 4 * 2**20
        self.peak = self.allocated

    def raise_if_failed(self):
        if self.failed:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def begin_session(self, traced):
        self.sessions += 1
        self._traced, self._to_lose = traced, self.loses_first

    def call(self, name, wait=None):
        """A call of the runtime. It lasts until `wait` returns, and for a few microseconds."""
        self.raise_if_failed()
        start, correlation = time_ns(), next(self._correlations)
        if wait:
            wait()
        while (end := time_ns()) < start + 3_000:
            pass
        if self._traced:
            self._tracer.report_call(self.names.get(name, name).encode(), start, end, correlation)
        return correlation

    def launch(self, name="kernel", ns=1_000, call="cudaLaunchKernel", lost=False, wait=None):
        """Queue work, which runs after all that was queued before."""
        correlation = self.call(call, wait or self._wait_for_room)
        start = max(time_ns(), self.free_at)
        self.free_at = start + ns
        if self.queue_size:
            self._pending_ends.append(self.free_at)
        self.launched.append((name, ns))
        self._to_lose -= 1
        if self._traced and self._to_lose < 0 and not lost:
            self._tracer.report_work(
                self.names.get(name, name).encode(), start, start + ns, correlation
            )

    def _wait_for_room(self):
        if len(self._pending_ends) == self.queue_size:
            start, room_at = time_ns(), self._pending_ends.popleft()
            _sleep_until(room_at)
            if room_at > start and self._traced and self.reports_full_queue:
                self._tracer.report_overhead(b"Command Buffer Full", start, time_ns())

    def drain(self):
        self.peer_has_sent.wait()
        _sleep_until(self.free_at + 5_000)

    def shrink(self, room, outside=0):
        """Leave `room` beside today's blocks and `outside` bytes, and from now on keep segments."""
        self.reserve = Segments(self.allocated, room, outside)

    def allocate(self, size, address=None):
        """Returns the block, as its address and its rounded size."""
        size = -(-size // BLOCK) * BLOCK
        if self.allocated + size > self.capacity:
            raise RuntimeError(f"Simulated backend out of memory. Tried to allocate {size} bytes.")
        address = address or next(self._addresses) << 32
        self.reserve.take(address, size)
        self.allocations += 1
        self._change(address, size)
        return address, size

    def release(self, address, size):
        self._change(address, -size)
        self.reserve.give_back(address, size)

    def take_workspace(self):
        if self.workspace_bytes and threading.get_ident() not in self._has_workspace:
            self._has_workspace.add(threading.get_ident())
            self.allocate(self.workspace_bytes)

    def _change(self, address, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        if self.reports_blocks:
            self._tracer.report_block(address, size)
