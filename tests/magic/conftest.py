"""One real kernel for the magic's tests, which each get a fresh namespace in it."""

import ast
import re
from dataclasses import dataclass

import pytest
from jupyter_client.manager import start_new_kernel

TIMEOUT_S = 120
SETUP = """
%load_ext nbprof
import asyncio, time, torch, nbprof
from torch import nn
from tests.support.checks import assert_adds_up
from tests.support.checks import rows
model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
other = nn.Linear(8, 8)
x = torch.ones(2, 8)
"""


@dataclass
class Cell:
    status: str
    messages: list

    def of(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def stream(self, name):
        return "".join(part["text"] for part in self.of("stream") if part["name"] == name)

    @property
    def values(self):
        return [result["data"]["text/plain"] for result in self.of("execute_result")]

    @property
    def bundles(self):
        return [shown["data"] for shown in self.of("display_data", "update_display_data")]

    @property
    def shown(self):
        return "\n".join(bundle.get("text/plain", "") for bundle in self.bundles)

    @property
    def traceback(self):
        (error,) = self.of("error")
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error["traceback"]))


class Kernel:
    def __init__(self, folder):
        self.folder = folder
        self.manager, self.client = start_new_kernel(startup_timeout=TIMEOUT_S, cwd=str(folder))

    def run_with(self, metadata, code):
        """Run `code` in a request that carries a front end's `metadata`."""
        content = {"code": code, "silent": False}
        request = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(request)

    def run(self, code, interrupt_on=None):
        messages = []

        def collect(message):
            nonlocal interrupt_on
            messages.append(message)
            if interrupt_on and interrupt_on in str(message["content"].get("data")):
                interrupt_on = None
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(
            code, output_hook=collect, timeout=TIMEOUT_S, stop_on_error=False
        )
        return Cell(reply["content"]["status"], messages)

    def value(self, expression):
        cell = self.run(f"print(repr({expression}))")
        assert cell.status == "ok", cell.traceback
        return ast.literal_eval(cell.stream("stdout"))

    def paths(self, name="_modprof"):
        return self.value(f"assert_adds_up({name}) or {name}.df.path.tolist()")[1:]


@pytest.fixture(scope="package")
def started(tmp_path_factory, pytestconfig):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    try:
        kernel.run(f"import sys; sys.path.insert(0, {str(pytestconfig.rootpath)!r})")
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(started):
    assert started.run(f"%reset -f\n{SETUP}").status == "ok"
    return started
