"""`%%modprof --tune`."""

import pytest

STEP = """
optimizer.zero_grad()
loss = model(x).square().mean()
loss.backward()
optimizer.step()
print("a step")
"""


def test_it_shows_the_trials_and_leaves_the_model(kernel):
    kernel.run("optimizer = torch.optim.Adam(model.parameters()); was = model[0].weight.clone()")
    for _ in range(2):  # The result holds the model, and may be replaced all the same.
        cell = kernel.run(f"%%modprof --tune --seconds 2 --csv trials.csv{STEP}")
        assert cell.status == "ok", cell.traceback
    assert cell.stream("stdout") == "a step\n" and not cell.stream("stderr")
    assert "profiling the original" in cell.shown
    assert "nbprof-tuning" in cell.bundles[-1]["text/html"]
    assert kernel.value("(model[0].weight.equal(was), len(optimizer.state))") == (True, 0)
    assert kernel.value("loss.item() == model(x).square().mean().item()")
    assert "fused_optimizer" in (kernel.folder / "trials.csv").read_text()
    assert kernel.run("_modprof.apply()(); _modprof.undo()").stream("stdout") == "a step\n"


def test_stop_keeps_the_trials(kernel):
    code = "%%modprof -o trials --tune\nmodel(x); time.sleep(0.05)"
    cell = kernel.run(code, interrupt_on="trying no_grad")
    assert "KeyboardInterrupt" in cell.traceback and "nbprof/" not in cell.traceback
    assert kernel.value("trials.notes") == ["An interrupt ended the trials early."]
    assert kernel.value("model[0].weight.requires_grad")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tune --repeat 3", "--repeat does not go with --tune"),
        ("--goal memory", "--goal needs --tune"),
        ("--tune --seconds -1", "seconds must be a number above 0"),
    ],
)
def test_options_that_do_not_fit(kernel, line, message):
    cell = kernel.run(f"%%modprof {line}\nprint('ran')")
    assert message in cell.stream("stderr") and not cell.stream("stdout")


def test_against_compares_the_outputs(kernel):
    cell = kernel.run('%%modprof --static --repeat 1 --against "model(x)"\ny = model(x)')
    assert "same outputs" in cell.shown
