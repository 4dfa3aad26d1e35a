"""How long the explorer takes to paint and to respond, in JupyterLab.

    python -m tests.benchmarks.browser [--rows 2000 20000] [--repeat 7]

Times are taken inside the page and end when the next frame has been painted. The peer is the same
table as one stock `ipywidgets.HTML` of nested `<details>`, the quickest tree that ipywidgets makes
by itself, which can only expand.
"""

import argparse
import statistics
import tempfile
from html import escape
from pathlib import Path

from tests.ui import lab

# The clock starts when the last message of a displayed widget reaches the page: the data is ready.
FIRST_PAINT = """async ([index, selector]) => {
  const panel = jupyterapp.shell.currentWidget;
  const { kernel } = panel.sessionContext.session;
  let ready;
  const listen = (_, { header }) => {
    if (["display_data", "execute_result"].includes(header.msg_type)) ready = performance.now();
  };
  kernel.iopubMessage.connect(listen);
  panel.content.activeCellIndex = index;
  const { node } = panel.content.activeCell;
  const old = node.querySelector(selector);
  jupyterapp.commands.execute("notebook:run-cell");
  const drawn = () => {
    const now = node.querySelector(selector);
    return now !== old && now?.offsetHeight;
  };
  while (!drawn()) await new Promise(requestAnimationFrame);
  await new Promise(resolve => setTimeout(resolve));
  kernel.iopubMessage.disconnect(listen);
  return performance.now() - ready;
}"""

TIMED = """async (cell, source) => {
  const painted = () => new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)));
  const set = (selector, value, type) => {
    const control = cell.querySelector(selector);
    control.value = value;
    control.dispatchEvent(new Event(type));
  };
  const click = (selector, text) =>
    [...cell.querySelectorAll(selector)].find(element => element.textContent === text).click();
  const act = new Function("cell", "set", "click", source);
  await new Promise(resolve => setTimeout(resolve, 300));
  const start = performance.now();
  act(cell, set, click);
  await painted();
  return performance.now() - start;
}"""

# In this order, so that each action after the first works on the fully expanded tree.
ACTIONS = {
    "expand all": 'set("[aria-label=Depth]", "all", "change")',
    "sort": 'click("[role=columnheader]", "Self")',
    "switch view": 'click("button", "Memory")',
    "select": 'cell.querySelectorAll("[role=row][data-path]")[1].click()',
    "filter": 'set("input[type=search]", "linear", "input")',
    "clear filter": 'set("input[type=search]", "", "input")',
    "fold": 'click("button", "Fold")',
    "filter folded": 'set("input[type=search]", "m12", "input")',
    "by class": 'click("button", "By class")',
}
PEER_EXPAND = 'cell.querySelectorAll("details").forEach(details => details.open = true)'


def stock_tree(profile):
    import ipywidgets

    df = profile.df
    parts = []
    for row, below in zip(df.itertuples(), [*df.depth[1:], 0], strict=True):
        text = escape(f"{row.name} {row.type} {row.cpu_ms:.2f} ms {row.cpu_self_ms:.2f} ms")
        if below > row.depth:
            parts.append(f"<details{' open' * (row.depth < 2)}><summary>{text}</summary>")
        else:
            parts.append(f"<div>{text}</div>" + "</details>" * (row.depth - below))
    return ipywidgets.HTML(
        f'<div class="peer" style="height:500px;overflow:auto">{"".join(parts)}</div>'
    )


def measure(server, page, rows, repeat):
    set_up = (
        "from tests.benchmarks.browser import stock_tree\n"
        f"from tests.ui.samples import wide\np = wide({rows})"
    )
    server.create(f"{rows}.ipynb", [set_up, "p", "stock_tree(p)"])
    notebook = server.open(page, f"{rows}.ipynb")
    notebook.run(0)
    ours = {name: [] for name in ("first paint", *ACTIONS)}
    peer = {"first paint": [], "expand all": []}
    for _ in range(repeat):
        ours["first paint"].append(page.evaluate(FIRST_PAINT, [1, "[role=row][data-path]"]))
        for name, source in ACTIONS.items():
            ours[name].append(notebook.cell(1).evaluate(TIMED, source))
            if name == "expand all":
                count = notebook.cell(1).get_by_role("treegrid").get_attribute("aria-rowcount")
                assert int(count) == rows + 1
        notebook.command("notebook:clear-all-cell-outputs")
        peer["first paint"].append(page.evaluate(FIRST_PAINT, [2, ".peer"]))
        peer["expand all"].append(notebook.cell(2).evaluate(TIMED, PEER_EXPAND))
        notebook.command("notebook:clear-all-cell-outputs")
    notebook.command("docmanager:save")
    return ours, peer


def report(rows, ours, peer):
    print(f"\n{rows:,} rows    median ms (least to most)   stock HTML ms   ratio")
    for name, times in ours.items():
        median = statistics.median(times)
        spread = f"({min(times):.0f} to {max(times):.0f})"
        line = f"{name:<14}{median:>8.0f} {spread:<18}"
        if name in peer:
            other = statistics.median(peer[name])
            line += f"{other:>16.0f}{median / other:>8.3f}"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 20_000])
    parser.add_argument("--repeat", type=int, default=7)
    options = parser.parse_args()
    if not lab.find_chromium():
        parser.error("chromium is not on PATH")
    with (
        tempfile.TemporaryDirectory() as folder,
        lab.jupyter_lab(Path(folder)) as server,
        lab.chromium() as browser,
    ):
        for rows in options.rows:
            page, _ = lab.new_page(browser, server.origin)
            report(rows, *measure(server, page, rows, options.repeat))
            page.context.close()
            server.stop_kernels()


if __name__ == "__main__":
    main()
