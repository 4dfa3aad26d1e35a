"""Private notebook servers on loopback, and Chromium to drive them."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
TIMEOUT_MS = 90_000

_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
    "@jupyter-widgets/jupyterlab-manager/plugin": {"saveState": True},
}


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        yield browser
        browser.close()


def new_page(browser, origin, width=1100, height=1400, **options):
    """A page that can reach only `origin`, and a list that gathers whatever goes wrong in it."""
    page = browser.new_context(viewport={"width": width, "height": height}, **options).new_page()
    problems = []

    def refuse(route):
        problems.append(f"asked for {route.request.url}")
        route.abort()

    page.route(lambda url: not url.startswith((origin, "blob:", "data:")), refuse)
    page.on("console", lambda entry: entry.type == "error" and problems.append(entry.text))
    # Notebook 7 raises an error of its own as it starts, in an empty notebook too.
    page.on("pageerror", lambda e: "(reading 'schema')" in str(e) or problems.append(str(e)))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    return page, problems


def jupyter_environment(folder):
    """Keeps Jupyter away from the user's own settings, and makes this Python its kernel."""
    kernel = folder / "data" / "kernels" / "python3"
    kernel.mkdir(parents=True, exist_ok=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "Python 3", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    return {
        "JUPYTER_PATH": str(folder / "data"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "IPYTHONDIR": str(folder / "ipython"),
        "PYTHONPATH": str(REPOSITORY),
        # On a busy machine, torch's threads spin while they wait for each other.
        "OMP_NUM_THREADS": "1",
    }


class Lab:
    def __init__(self, folder, app):
        self.folder, self.app = folder, app
        self.port = free_port()
        self.origin = f"http://127.0.0.1:{self.port}"
        self.token = secrets.token_hex(16)

    def request(self, path, method="GET", body=None):
        headers = {"Authorization": f"token {self.token}"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self.origin + path, data, headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=60) as reply:
            return json.loads(reply.read() or "null")

    def stop_kernels(self):
        for session in self.request("/api/sessions"):
            self.request(f"/api/sessions/{session['id']}", "DELETE")

    def create(self, name, sources):
        import nbformat

        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
        nbformat.write(notebook, self.folder / name)

    def open(self, page, name):
        in_lab = self.app == "jupyterlab"
        route = f"lab/workspaces/{secrets.token_hex(4)}/tree" if in_lab else "notebooks"
        page.set_default_timeout(TIMEOUT_MS)
        page.goto(f"{self.origin}/{route}/{name}?token={self.token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
            "?.status === 'idle'"
        )
        if in_lab:
            page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        return Notebook(page)


class Notebook:
    def __init__(self, page):
        self.page = page

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def command(self, name):
        self.page.evaluate("name => jupyterapp.commands.execute(name).then(() => {})", name)

    def run(self, index):
        """Run a cell, wait for it to finish, and return it."""
        activate = "index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }"
        self.page.evaluate(activate, index)
        self.command("notebook:run-cell")
        return self.cell(index)

    def evaluate(self, expression, code=""):
        """Run `code` in the kernel, then return the value of `expression`, through JSON."""
        reply = self.page.evaluate(
            """async ([code, value]) => {
              const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
              const request = kernel.requestExecute({ code, user_expressions: { value } });
              return (await request.done).content;
            }""",
            [code, f"__import__('json').dumps({expression}).encode().hex()"],
        )
        result = reply.get("user_expressions", {}).get("value", reply)
        assert result["status"] == "ok", result
        return json.loads(bytes.fromhex(result["data"]["text/plain"].strip("'")))


@contextmanager
def jupyter_lab(folder, app="jupyterlab"):
    """Serve `folder`/notebooks until the block ends."""
    lab = Lab(folder / "notebooks", app)
    lab.folder.mkdir(exist_ok=True)
    for plugin, values in _SETTINGS.items():
        file = folder / "config" / "lab" / "user-settings" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    arguments = [
        *(app, "--no-browser", "--allow-root", f"--ServerApp.root_dir={lab.folder}"),
        *("--ip=127.0.0.1", f"--port={lab.port}", "--ServerApp.port_retries=0"),
        f"--IdentityProvider.token={lab.token}",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
    ]
    with serving(arguments, lab.port, folder, jupyter_environment(folder)):
        yield lab


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(arguments, port, folder, variables):
    """Run `python -m` with `arguments`. The block starts once it listens on `port`."""
    log = folder / "server.log"
    with log.open("w") as output:
        command, environment = [sys.executable, "-m", *arguments], os.environ | variables
        server = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )
    try:
        _wait_until_up(port, server, log)
        yield
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()


def _wait_until_up(port, server, log):
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except OSError:
            time.sleep(0.2)
    raise RuntimeError(f"The server did not start:\n{log.read_text()}")
