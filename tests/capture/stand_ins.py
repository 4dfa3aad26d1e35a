"""Objects that answer as Kineto's in-memory events do, built from a trace's JSON events."""

from types import SimpleNamespace

from nbprof.attribution.recording import NODE_PREFIX

DEVICE_SIDE = ("kernel", "gpu_memcpy", "gpu_memset", "gpu_user_annotation", "cuda_sync")
LISTED = (*DEVICE_SIDE, "cpu_op", "cpu_instant_event", "cuda_runtime", "cuda_driver", "overhead")


def with_properties(name, *fields):
    members = {field: property(lambda self, field=field: self.values[field]) for field in fields}

    def init(self, **values):
        self.values = values

    return type(name, (), members | {"__init__": init})


TreeEvent = with_properties(
    "TreeEvent", "extra_fields", "start_time_ns", "end_time_ns", "start_tid", "children", "name"
)
Allocation = with_properties("Allocation", "alloc_size", "ptr", "device")
Operator = with_properties("Operator", "sequence_number")


class Event211:
    """The methods of `_KinetoEvent` in torch 2.11."""

    def __init__(self, raw, start, kineto_thread):
        self.raw, self.args = raw, raw.get("args", {})
        self.start, self.kineto_thread = start, kineto_thread

    def name(self):
        return self.raw["name"]

    def start_ns(self):
        return self.start

    def end_ns(self):
        return self.start + round(self.raw.get("dur", 0) * 1000)

    def device_type(self):
        on_gpu = self.raw["cat"] in DEVICE_SIDE or self.args.get("Device Type")
        return SimpleNamespace(name="CUDA" if on_gpu else "CPU")

    def device_index(self):
        return self.raw["pid"]

    def device_resource_id(self):
        return self.raw["tid"]

    def start_thread_id(self):
        return self.kineto_thread

    def fwd_thread_id(self):
        return self.args.get("Fwd thread id", 0)

    def correlation_id(self):
        return self.args.get("correlation", self.args.get("External id", 0))

    def is_user_annotation(self):
        return "user_annotation" in self.raw["cat"] or self.args.get("Device Type", 0) > 0


class Event214(Event211):
    def activity_type(self):
        return self.raw["cat"]


class Result:
    """What Kineto returns with backward nodes, memory and the GPU switched on."""

    def __init__(self, events, event_class, main):
        events = [e for e in events if e.get("cat") in LISTED and e["ph"] in "Xi"]
        events = [e for e in events if e["cat"] != "cpu_op" or e["name"].startswith(NODE_PREFIX)]
        self.origin = min(e["ts"] for e in events)
        threads = {main: 1}
        self._events, self._tree = [], []
        for raw in events:
            start = round((raw["ts"] - self.origin) * 1000)
            from_torch = raw["cat"] in ("cpu_op", "cpu_instant_event")
            # A launch carries the id of the thread that stopped the profiler.
            thread = threads.setdefault(raw["tid"], len(threads) + 1) if from_torch else 1
            event = event_class(raw, start, thread)
            self._events.append(event)
            self._tree.append(
                TreeEvent(
                    extra_fields=self._fields(raw["cat"], event.args),
                    start_time_ns=start,
                    end_time_ns=event.end_ns(),
                    start_tid=thread,
                    children=[],
                    name=raw["name"],
                )
            )
        self.end = max(event.end_ns() for event in self._events)

    @staticmethod
    def _fields(category, args):
        if category == "cpu_op":
            return Operator(sequence_number=args.get("Sequence number", -1))
        if category != "cpu_instant_event":
            return object()
        kind = {0: "cpu", 1: "cuda", 6: "hip"}[args["Device Type"]]
        device = SimpleNamespace(type=kind, index=args["Device Id"])
        return Allocation(alloc_size=args["Bytes"], ptr=args["Addr"], device=device)

    def events(self):
        return self._events

    def experimental_event_tree(self):
        return self._tree
