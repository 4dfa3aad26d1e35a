"""Python drops a Ctrl-C that is raised in a finalizer, so none of nbprof's may raise one."""

import _thread
import operator
import signal
import weakref

import pytest
import torch
from torch import nn

import nbprof
from nbprof.capture.weak_map import WeakMap
from tests.support.interrupts import stop_in

X = torch.ones(2, 4, requires_grad=True)


def assert_interrupts(holder):
    """Empty the list, with a Ctrl-C just before. No bytecode runs between the two."""
    actions = [_thread.interrupt_main, holder.clear]
    with pytest.raises(KeyboardInterrupt):
        list(map(operator.methodcaller("__call__"), actions))
        signal.getsignal(signal.SIGINT)


def test_as_a_model_dies():
    # Once dynamo has run, `__init__` gives each module a callback of dynamo's own.
    holder = [object.__new__(nn.Linear)]
    vars(holder[0]).update(vars(nn.Linear(4, 4)))
    alive = weakref.ref(holder[0])
    with nbprof.profile():
        holder[0](X)
        assert_interrupts(holder)
        assert alive() is None


def test_as_an_optimizer_dies():
    torch.optim.SGD([X], 0.1)  # The first one imports dynamo, whose frames keep it alive.
    holder = [torch.optim.SGD([X], 0.1)]
    alive = weakref.ref(holder[0])
    with nbprof.profile():
        holder[0].step()
        assert_interrupts(holder)
        assert alive() is None


def test_as_a_compiled_graphs_autograd_node_dies():
    model = torch.compile(nn.Linear(4, 4, bias=False))
    model(X)
    with nbprof.profile():
        assert_interrupts([model(X)])


def test_as_traced_code_dies():
    with nbprof.profile(lines=True):
        holder = [eval(compile("lambda: 1", __file__, "eval"))]
        holder[0]()
        assert_interrupts(holder)


@pytest.mark.parametrize("when", ["before", "during", "never started"])
def test_as_a_capture_is_dropped(when):
    holder = [nbprof.profile()]
    p = holder[0].profile
    if when != "never started":
        holder[0].start()
    if when == "during":
        with pytest.raises(KeyboardInterrupt):
            stop_in("report")
            holder.clear()
    else:
        assert_interrupts(holder)
    with nbprof.profile():
        pass
    assert when == "never started" or p.df.path.tolist() == ["(cell)"]


def test_a_weak_map_lets_go_of_the_value_with_its_key():
    keys, values, known = [nn.ReLU(), nn.ReLU()], [nn.ReLU()], WeakMap()
    alive = weakref.ref(known.put(keys[0], values.pop()))
    known.put(keys[1], 1)
    del keys[0]
    assert alive() is None and known.living() == keys and known.get(keys[0]) == 1
