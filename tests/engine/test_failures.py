import asyncio
import dataclasses
import gc
import re
import traceback
from contextlib import suppress
from unittest.mock import Mock

import numpy as np
import pytest
import trio

import ndflow as nd
from ndflow.engine import Var
from tests.helpers import DEADLINE, fail, masked, notes, this_line, until


def raises(error):
    def function(*arguments):
        raise error

    return function


def test_a_failure_is_raised_at_every_read_and_names_the_line():
    variable = Var()
    nd.push(raises(KeyError("missing")), writes=[variable], name="look-up")
    line = this_line(-1)
    for _ in range(2):
        with pytest.raises(KeyError, match="missing") as caught:
            variable.wait_to_read(DEADLINE)
        assert line in notes(caught)
        assert notes(caught).count("operation 'look-up'") == 1


def test_a_failure_flows_to_readers_and_spares_other_work():
    broken, derived, unrelated, log = fail(Var()), Var(), Var(), []
    nd.push(lambda: log.append("derived"), [broken], [derived])
    nd.push(lambda: log.append("unrelated"), writes=[unrelated])
    nd.waitall()
    assert log == ["unrelated"]
    with pytest.raises(KeyError):
        derived.wait_to_read(DEADLINE)


def test_waitall_raises_each_unseen_failure_once():
    first, second = Var(), Var()
    nd.push(raises(KeyError()), writes=[first])
    nd.push(raises(OSError()), writes=[second])
    with pytest.raises(ExceptionGroup) as caught:
        nd.waitall()
    assert {type(error) for error in caught.value.exceptions} == {KeyError, OSError}
    nd.waitall()
    with pytest.raises(KeyError):
        first.wait_to_read(DEADLINE)
    with pytest.raises(OSError, match=r"^"):
        second.wait_to_read(DEADLINE)


def test_clear_error_lets_a_variable_be_used_again():
    variable, log = fail(Var()), []
    nd.push(lambda: log.append("skipped"), writes=[variable])
    variable.clear_error()
    nd.push(lambda: log.append("ran"), writes=[variable])
    variable.wait_to_read(DEADLINE)
    assert log == ["ran"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda done: done(KeyError()), KeyError),
        (raises(KeyError()), KeyError),
        (lambda done: (done(), 1 / 0), ZeroDivisionError),
        (lambda done: done("text"), TypeError),
        (lambda: None, TypeError),
        (raises(SystemExit()), SystemExit),
        (lambda done: done(asyncio.CancelledError()), RuntimeError),
    ],
)
def test_an_asynchronous_operation_never_loses_its_error(function, expected):
    variable = Var()
    nd.push_async(function, writes=[variable])
    with pytest.raises(expected):
        variable.wait_to_read(DEADLINE)


def test_a_frozen_exception_is_a_failure_like_any_other():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    variable = Var()
    nd.push(raises(Frozen(7)), writes=[variable])
    with pytest.raises(Frozen) as caught:
        variable.wait_to_read(DEADLINE)
    assert __file__ in notes(caught)


def test_a_generator_that_caught_the_error_lives_on():
    def catcher():
        try:
            raise KeyError
        except KeyError as error:
            yield error
        yield "alive"

    generator = catcher()
    nd.push_async(lambda done: done(next(generator)))
    with pytest.raises(KeyError):
        nd.waitall()
    assert next(generator) == "alive"


def test_unseen_failures_do_not_pile_up(capfd):
    nd.configure(workers=1)
    for number in range(1003):
        nd.push(raises(KeyError(number)))
    with pytest.raises(ExceptionGroup) as caught:
        nd.waitall()
    assert len(caught.value.exceptions) + capfd.readouterr().err.count("KeyError: ") == 1003
    assert len(caught.value.exceptions) <= 1000


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("call", "expected", "message"),
    [
        (lambda: nd.push(3), TypeError, "plain function"),
        (lambda: nd.push(coroutine), TypeError, "plain function"),
        (lambda: nd.push(lambda: (yield)), TypeError, "plain function"),
        (lambda: nd.push(print, reads=["x"]), TypeError, "got str"),
        (lambda: nd.push(print, device="cpu"), TypeError, r"nd.cpu\(0\)"),
        (lambda: nd.push(print, priority="high"), TypeError, "priority"),
        (lambda: Var().wait_to_read(-1), ValueError, "timeout"),
        (lambda: nd.configure(workers=0), ValueError, "workers"),
        (lambda: nd.configure(engine="fast"), ValueError, "'threaded' or 'serial'"),
        (lambda: nd.cpu(-1), ValueError, "0 or more"),
    ],
)
def test_bad_arguments_raise_at_the_call(call, expected, message):
    with pytest.raises(expected, match=message):
        call()


def failed_push(x):
    nd.push(lambda buffer: {}[x.dtype], writes=[x])  # Its closure holds the array too.


def failed_chain(x):
    def function(buffer):
        try:
            raise OSError
        except OSError as cause:
            error = KeyError(x.dtype)
            raise error from cause

    nd.push(function, writes=[x])


def failed_loop(x):
    index = nd.array([10**6])
    x += nd.while_loop(lambda y: y[0] > 0, lambda y: (None, y + y[index]), x)[1]


def leave_scope(x):
    with nd.scope():
        failed_push(x)


def awaited(x):
    async def is_failed():  # An error that leaves `trio.run` is in a cycle of trio's.
        with suppress(KeyError):
            await x
            return False
        return True

    failed_push(x)
    if trio.run(is_failed):
        raise KeyError


def clear(x):
    until(x.is_ready)
    x.clear_error()


REQUESTS = {
    "read": lambda x: (failed_push(x), x.asnumpy()),
    "await": awaited,
    "cause": lambda x: (failed_chain(x), x.asnumpy()),
    "kernel": lambda x: (x + x[nd.array([10**6])]).asnumpy(),
    "loop": lambda x: (failed_loop(x), x.asnumpy()),
    "late index": lambda x: masked(x)[10**6, ...].asnumpy(),
    "waitall": lambda x: (failed_push(x), nd.waitall()),
    "scope": leave_scope,
    "access": lambda x: (failed_push(x), nd.access([x]).__enter__()),
    "clear_error": lambda x: (failed_push(x), clear(x)),
}


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_failed_request_frees_its_arrays_without_the_garbage_collector(kind):
    gc.disable()
    try:
        with nd.cpu(40 + list(REQUESTS).index(kind)):
            try:
                REQUESTS[kind](nd.array(np.ones(10_000)))
            except LookupError:
                pass
            else:
                pytest.fail("did not raise")
            until(lambda: nd.memory_stats().in_use == 0)
    finally:
        gc.enable()


class Custom(Exception):
    __slots__ = ("slot",)

    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.slot, self.detail = code, detail


class Homeless(Exception):
    __module__ = "builtins"  # like a class that `exec` makes

    def __new__(cls, *arguments):
        error = super().__new__(cls, *arguments)
        error.code = arguments[0]
        return error


@pytest.mark.parametrize(
    ("error", "names"),
    [
        (Custom(7, detail=[]), ["slot", "detail"]),
        (Custom(None, detail=None), ["slot", "detail"]),
        (np.exceptions.AxisError(3, 1), ["axis", "ndim"]),
        (Homeless(7), ["code"]),
        (FileNotFoundError(2, "missing", "name"), ["errno", "filename", "filename2"]),
        (OSError("plain"), ["errno"]),
        (UnicodeDecodeError("utf-8", b"abc", 1, 2, "bad"), ["object", "start", "end"]),
        (ExceptionGroup("many", [KeyError(1)]), ["exceptions"]),
        (SyntaxError("bad", ("file", 1, 2, "text")), ["lineno"]),
        (SystemExit(3), ["code"]),
    ],
)
def test_each_reader_gets_an_equal_exception_of_its_own(error, names):
    variable, caught = Var(), []
    error.__cause__ = ValueError()
    nd.push(raises(error), writes=[variable])
    for _ in range(2):
        with pytest.raises(type(error)) as raised:
            variable.wait_to_read(DEADLINE)
        caught.append(raised.value)
    caught[0].add_note("the first reader's")
    assert (type(caught[1]), str(caught[1])) == (type(error), str(error))
    for name in [*names, "args", "__cause__", "__suppress_context__"]:
        assert getattr(caught[1], name) == getattr(error, name)
    text = "".join(traceback.format_exception(caught[1]))
    assert re.search(r"in function\n.*raise error", text)
    assert "the first reader's" not in text


def frames_of_failure(function):
    variable = Var()
    nd.push(function, writes=[variable])
    with pytest.raises(LookupError) as caught:
        variable.wait_to_read(DEADLINE)
    return list(traceback.walk_tb(caught.tb))


@pytest.mark.parametrize("line", [1, 32, 33, 5000])
def test_a_debugger_finds_the_line_of_the_failed_frame(line):
    code = compile("\n" * (line - 1) + "{}[0]", "script", "exec")
    frame, found = frames_of_failure(lambda: exec(code, {}))[-1]
    assert (frame.f_lineno, found, frame.f_code.co_qualname) == (line, line, "<module>")


def test_an_exception_that_is_raised_again_shares_its_earlier_frames():
    function = raises(KeyError())
    first, second = frames_of_failure(function), frames_of_failure(function)
    assert second[-1][0] is first[-1][0]


def test_a_done_that_is_dropped_fails_its_operation():
    variable = Var()
    nd.push_async(lambda done: None, writes=[variable], name="forgetful")
    with pytest.raises(RuntimeError, match=r"done\(\) was not called") as caught:
        variable.wait_to_read(DEADLINE)
    assert "forgetful" in notes(caught)


def test_a_finalizer_may_call_a_done_that_is_collected_with_it():
    class Owner:
        def __init__(self, done):
            self.done, self.cycle = done, self

        def __del__(self):
            self.done()

    variable = Var()
    nd.push_async(Owner, writes=[variable])
    until(lambda: (gc.collect(), "Owner" not in nd.engine.dump())[1])
    variable.wait_to_read(DEADLINE)


@pytest.fixture
def refuse_threads(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    return lambda: monkeypatch.setattr(
        "ndflow.engine._workers._thread", Mock(start_new_thread=refuse)
    )


def test_work_fails_while_its_device_can_get_no_worker(gate, refuse_threads, monkeypatch):
    nd.configure(engine="threaded")
    variable = gate.hold(Var())
    until(lambda: "waits for done" in nd.engine.dump())
    refuse_threads()
    with nd.cpu(60):
        for _ in range(2000):
            nd.push(lambda: None, writes=[variable])
        gate.open()
        for item in variable, nd.sort(nd.array(np.ones(10_000))):
            with pytest.raises(RuntimeError, match=r"no thread could be started for cpu\(60\)"):
                item.wait_to_read(DEADLINE)
        nd.waitall()
        monkeypatch.undo()
        assert nd.sort(nd.ones(10_000)).sum().item() == 10_000


def test_a_function_that_waits_raises_if_no_thread_can_take_its_place(refuse_threads, monkeypatch):
    nd.configure(workers=1, engine="threaded")
    monkeypatch.setattr("ndflow.engine._workers.RETRY_SECONDS", 0.01)

    def function():
        refuse_threads()
        nd.sort(nd.ones(10_000)).wait_to_read(DEADLINE)

    nd.push(function, device=nd.cpu(61))
    with pytest.raises(RuntimeError, match="no thread could be started"):
        nd.waitall()
