"""However blocks are entered and left, each framework sees them nest, and none stays open."""

import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperinit import HyperinitError, init_empty_weights
from hyperinit.plugins import patched
from hyperinit.recording import nesting

NO_ERROR = (None, None, None)


@given(st.permutations([0, 0, 1, 1, 2, 2, 3, 3]))
def test_blocks_end_in_order_and_as_soon_as_they_can(events):
    stack, entered, left = [], set(), set()

    @contextmanager
    def framework(number):
        stack.append(number)
        yield
        assert stack.pop() == number

    for number in events:
        if number in entered:
            left.add(number)
            nesting.leave(number, NO_ERROR)
        else:
            entered.add(number)
            nesting.enter(number, lambda contexts, n=number: contexts.enter_context(framework(n)))
        assert entered - left <= set(stack)
        assert not left & set(stack[-1:])
    assert stack == []


@pytest.mark.parametrize("when", ["opens", "ends"])
def test_ctrl_c_arrives_and_leaves_no_patch(when):
    framework = SimpleNamespace(a=1, b=1)

    def open_contexts(contexts):
        contexts.enter_context(patched(framework, "a", 2))
        if when == "opens":
            signal.raise_signal(signal.SIGINT)
        else:
            contexts.callback(signal.raise_signal, signal.SIGINT)
        contexts.enter_context(patched(framework, "b", 2))

    def use():
        nesting.enter(framework, open_contexts)
        nesting.leave(framework, NO_ERROR)

    # A shell starts background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            use()
    finally:
        signal.signal(signal.SIGINT, before)
    assert vars(framework) == {"a": 1, "b": 1}


def test_leaving_on_another_thread_is_refused():
    owner = object()
    thread = threading.Thread(target=nesting.enter, args=(owner, lambda contexts: None))
    thread.start()
    thread.join()
    with pytest.raises(HyperinitError, match="left on another"):
        nesting.leave(owner, NO_ERROR)


async def coroutine():
    pass


def generator():
    yield


async def stream():
    yield


@pytest.mark.parametrize("function", [coroutine, generator, stream])
def test_a_function_that_runs_later_cannot_be_decorated(function):
    with pytest.raises(TypeError, match="would defer nothing"):
        init_empty_weights()(function)


@pytest.mark.backend("mindspore", "torch")
def test_a_framework_that_is_first_imported_in_the_block_is_warned_of():
    program = """if True:
        import mindspore, hyperinit
        with hyperinit.init_empty_weights():
            import torch
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "torch was first imported inside the block" in done.stderr


@pytest.mark.backend("torch")
def test_the_compiler_keeps_no_patch_from_being_imported_in_a_block():
    program = """if True:
        import torch, hyperinit
        with hyperinit.init_empty_weights():
            import torch._dynamo
        assert torch._dynamo.mutation_guard.unpatched_nn_module_init is torch.nn.Module.__init__
    """
    subprocess.run([sys.executable, "-c", program], check=True)
