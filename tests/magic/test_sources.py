"""Code from a notebook is named by its cell, and travels with the profile."""

CLASS = """# A model
class Net(nn.Module):
    def forward(self, x):
        return x.sin()
net = Net()
defined_in = len(In) - 1
"""


def test_a_class_from_a_cell_has_that_cells_name_and_its_code(kernel):
    kernel.run(CLASS)
    cell = f"Cell In[{kernel.value('defined_in')}]"
    kernel.run("%%modprof -o p --quiet\nnet(x)")
    source = "p.details.set_index('path').loc['net', ['source_file', 'source_line']]"
    assert kernel.value(f"{source}.astype(str).tolist()") == [cell, "3.0"]
    code = "    def forward(self, x):\n        return x.sin()"
    assert kernel.value("p.sources.values.tolist()") == [["net", cell, 3, code]]


def test_the_roots_lines_are_the_cells_own(kernel):
    kernel.run(CLASS)
    shown = kernel.run(
        "%%modprof -o p --lines --repeat 2\n"
        "here = len(In) - 1\n"
        "\n"
        "await asyncio.sleep(0)\n"
        "for _ in range(3):\n"
        "    net(x)"
    ).shown
    here, there = (f"Cell In[{kernel.value(name)}]" for name in ("here", "defined_in"))
    assert kernel.value("p.lines.dropna(subset='line').iloc[:, [0, 1, 2, 5]].values.tolist()") == [
        ["(cell)", here, 2, 1],
        ["(cell)", here, 4, 1],
        ["(cell)", here, 5, 4],
        ["(cell)", here, 6, 3],
        ["net", there, 4, 3],
    ]
    assert f"{there}, line 4" in shown and "ipykernel_" not in shown


def test_what_the_notebook_saves_has_string_literals_only_with_verbatim(kernel):
    for option, kept in (("", False), ("--verbatim", True)):
        cell = kernel.run(f"%%modprof --lines --static {option}\ntime.sleep(0.01 * len('a key'))")
        assert "time.sleep" in cell.shown and ("a key" in str(cell.bundles)) == kept
