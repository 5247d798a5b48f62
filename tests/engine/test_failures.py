import asyncio
import dataclasses

import pytest

import ndflow as nd
from ndflow.engine import Var
from tests.helpers import DEADLINE, fail, notes, this_line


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
