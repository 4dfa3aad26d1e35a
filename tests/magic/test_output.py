"""`-o` never costs the user what a variable holds."""

import pytest


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ("model", "a model"),
        ("torch.optim.SGD(model.parameters())", "an optimizer"),
        ("x", "a tensor"),
        ("{'a': [model]}", "a model"),
        ("__import__('types').SimpleNamespace(policy=model)", "a model"),
        ("torch.utils.data.TensorDataset(x)", "a tensor"),
    ],
)
def test_it_refuses_before_the_cell_runs(kernel, value, content):
    kernel.run(f"net = same = {value}")
    cell = kernel.run("%%modprof -o net\nran = True")
    assert cell.status == "error" and f"-o net would overwrite {content}" in cell.stream("stderr")
    assert kernel.value("(net is same, 'ran' in dir())") == (True, False)


@pytest.mark.parametrize(
    ("options", "body", "kept"),
    [
        ("", "net = nn.Tanh(); net(x)", "Tanh"),
        ("--repeat 2", "net = model(x); 1 / 0", "Tensor"),
        ("", "net = await asyncio.sleep(0, model(x).sum().item())", "float"),
        ("", "net.append(model(x))", "list"),
        ('--against "net = other(x)" --repeat 1', "model(x)", "Tensor"),
    ],
)
def test_what_the_cell_assigns_stays_and_the_profile_goes_beside_it(kernel, options, body, kept):
    kernel.run("net = []")
    cell = kernel.run(f"%%modprof -o net --quiet {options}\n{body}")
    assert "The profile is in _modprof." in cell.stream("stderr")
    assert kernel.value("(type(net).__name__, len(_modprof.df) > 1)") == (kept, True)


def test_the_default_variable_gives_way_too(kernel):
    cell = kernel.run("%%modprof --quiet\n_modprof = model(x)")
    assert "The profile is in _modprof_." in cell.stream("stderr")
    assert kernel.value("len(_modprof)") == 2 and kernel.paths("_modprof_")[0] == "model"


def test_an_earlier_profile_or_a_plain_value_is_replaced(kernel):
    kernel.run("p = list(range(100_000))")
    for name in ("model", "other"):
        assert kernel.run(f"%%modprof -o p --quiet\n{name}(x);").stream("stderr") == ""
        assert kernel.paths("p")[0] == name
