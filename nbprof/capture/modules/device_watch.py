"""Finds, from the models' tensors, a device that Kineto does not trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbprof.capture.backend import accelerators, storage, torch_state
from nbprof.capture.backend.accelerators.base import Device
from nbprof.capture.backend.accelerators.untraced import Untraced
from nbprof.capture.modules import shapes


class DeviceWatch:
    """Is shown each row's first call and every call of a model. The first kind of device counts."""

    def __init__(self) -> None:
        self.accelerator: Untraced | None = None
        #: Its devices that tensors were on.
        self.indexes: list[int] = []
        #: Each is called with a device's kind and index, when it is first met.
        self.on_device: list[Callable[[Untraced, int], None]] = []
        #: Called before a model, a loader or a section begins outside any module.
        self.on_outermost: Callable[[], object] = lambda: None
        #: Called with each module that is shown, while it is set.
        self.on_module: Callable[[Any], None] | None = None

    def met(self) -> list[Device]:
        return [Device(self.accelerator, index) for index in self.indexes if self.accelerator]

    def see(self, module: Any, args: Any, kwargs: Any) -> None:
        """`module` is `None` for a compiled function."""
        with torch_state.unobserved():
            if self.on_module and module is not None:
                self.on_module(module)
            tensors = shapes.given_tensors(args, kwargs)
            tensors += torch_state.own_parameters(module)[:1] if module is not None else ()
            found = {t.device for t in tensors if not (t.is_cpu or storage.is_imaginary(t))}
        for device in found:
            kind, index = accelerators.of_type(device.type), device.index or 0
            if isinstance(kind, Untraced) and self.accelerator in (None, kind):
                self.accelerator = kind
                if index not in self.indexes:
                    self.indexes.append(index)
                    for listener in self.on_device:
                        listener(kind, index)
