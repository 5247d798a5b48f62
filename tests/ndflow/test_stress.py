"""The stress run passes, and its checks can fail."""

import os
import re
import runpy
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import attrs
import numpy as np
import pytest

import ndflow as nd
from ndflow._cli import main
from ndflow._stress import StressError, failures, oracle, performance
from ndflow._stress.hosts import Host
from ndflow._stress.results import compare_failure, compare_values
from ndflow._stress.runner import watch
from ndflow._stress.timeline import Timeline, Use, check_order
from ndflow._stress.writer import Outline, write_program
from ndflow.engine._ledger import Ledger
from ndflow.storage.layout import Layout
from tests.helpers import DEADLINE, ROOT, run_python

COMMAND = [sys.executable, "-m", "ndflow", "stress"]
MUTANTS = runpy.run_path(str(ROOT / "scripts" / "_mutants.py"))
SMALL = Outline(n=3, episodes=2, statements=10, depth=1)


def stress(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=100)


# The command.


def test_a_short_run_passes():
    run = stress("--seed", "0", "--operations", "50000")
    assert run.returncode == 0, run.stderr
    assert run.stderr == ""
    operations = re.search(r"Passed: \d+ rounds, ([\d,]+) operations", run.stdout)[1]
    assert int(operations.replace(",", "")) >= 50_000


def test_a_round_that_does_not_end_fails_with_its_seed():
    run = stress("--seed", "41", "--timeout", "1e-9", "--processes", "1")
    assert run.returncode == 1
    assert "FAILED" in run.stdout
    assert "hang: the round did not end" in run.stderr
    assert run.stderr.endswith("ndflow stress --seed 41 --repeat\n")


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_ends_an_endless_run():
    command, pipe = [*COMMAND, "--seconds", "inf"], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Stressing")
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=DEADLINE)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "KeyboardInterrupt" not in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("strain", "invalid choice: 'strain'"),
        ("stress --seconds 0", "--seconds: must be a number of seconds above 0, got '0'"),
        ("stress --seconds nan", "--seconds: must be a number of seconds above 0"),
        ("stress --timeout soon", "--timeout: must be a number of seconds above 0"),
        ("stress --seed -1", "--seed: must be a whole number, 0 or more, got '-1'"),
        ("stress --operations 1.5", "--operations: must be a whole number, 1 or more"),
        ("stress --processes 0", "--processes: must be a whole number, 1 or more"),
    ],
)
def test_bad_arguments_are_explained(capsys, arguments, message):
    with pytest.raises(SystemExit) as caught:
        main(arguments.split())
    assert caught.value.code == 2
    assert message in capsys.readouterr().err


def test_importing_ndflow_does_not_import_it():
    run = run_python("import sys; print([name for name in sys.modules if '_stress' in name])")
    assert run.stdout == "[]\n"


def test_a_seed_decides_the_program():
    first, again, other = (write_program(seed, SMALL).source for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("name", MUTANTS["MUTATIONS"])
def test_every_mutation_still_applies(name):
    mutation = MUTANTS["MUTATIONS"][name]
    assert mutation.applies()
    source = (MUTANTS["PACKAGE"] / mutation.path).read_text()
    compile(source.replace(mutation.original, mutation.broken), mutation.path, "exec")


# The order.

EVEN, ODD = Layout(0, (4,), (2,)), Layout(1, (4,), (2,))
BACKWARDS, EMPTY = Layout(6, (2,), (-3,)), Layout(0, (0,), (1,))


def use(action, layout, started, finished, variable="x"):
    event = SimpleNamespace(name=action, site=("program", 1), started=started, finished=finished)
    return Use(variable, layout, action == "write", event)


@pytest.mark.parametrize("actions", [("write", "write"), ("write", "read"), ("read", "write")])
@pytest.mark.parametrize("layouts", [(None, None), (EVEN, None), (ODD, BACKWARDS)])
@pytest.mark.parametrize(("times", "how"), [((15, 25), "overlapped"), ((1, 5), "ran before")])
def test_conflicting_uses_must_keep_their_order(actions, layouts, times, how):
    first = use(actions[0], layouts[0], 10, 20)
    check_order([first, use(actions[1], layouts[1], 20, 30)])
    with pytest.raises(StressError, match=how):
        check_order([first, use(actions[1], layouts[1], *times)])


def test_a_conflict_is_found_behind_uses_that_ended_early():
    uses = [use("write", EVEN, 1, 50), use("write", ODD, 2, 3), use("read", EVEN, 10, 11)]
    with pytest.raises(StressError, match="overlapped"):
        check_order(uses)


@pytest.mark.parametrize(
    "innocent",
    [
        use("read", None, 11, 12),
        use("write", ODD, 11, 12),
        use("write", EMPTY, 11, 12),
        use("write", EVEN, 11, 12, variable="y"),
        use("write", EVEN, 0, 12),
    ],
    ids=["a read", "other elements", "no elements", "another variable", "dropped"],
)
def test_only_a_conflict_is_blamed(innocent):
    with pytest.raises(StressError, match="a write of everything"):
        check_order([use("read", EVEN, 10, 20), innocent, use("write", None, 19, 30)])


def test_the_timeline_records_exact_elements(gate):
    x, timeline = nd.zeros(8), Timeline(seed=0, delay_rate=0)
    with timeline.recording():
        gate.hold(x[::2])
        gate.hold_reading(x[1::2])
    assert [(use.layout, use.writes) for use in timeline.uses] == [(EVEN, True), (ODD, False)]


def test_the_timeline_catches_an_engine_that_ignores_a_conflict(gate, monkeypatch):
    x, timeline, ran = nd.zeros(8), Timeline(seed=0, delay_rate=0), threading.Event()
    with timeline.recording():
        gate.hold(x[::2])
        with monkeypatch.context() as patch:
            patch.setattr(Ledger, "find", lambda *arguments: None)
            nd.push(lambda buffer: ran.set(), reads=[x[5:7]])
    assert ran.wait(DEADLINE)
    gate.open()
    x.wait_to_write(DEADLINE)
    with pytest.raises(StressError, match="broken order: a read"):
        check_order(timeline.uses)


# Results and failures.


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (np.array([1, 5]), r"1 of 2 elements differ; at \(1,\), expected 2, but got 5"),
        (np.array([[1, 2]]), "shape"),
        (np.array([1.0, 2.0]), "float64"),
        (nd.Cancelled(), "expected values"),
    ],
)
def test_wrong_values_are_rejected(found, message):
    with pytest.raises(StressError, match=message):
        compare_values(found, np.array([1, 2]))


@pytest.mark.parametrize("found", [np.ones(1), failures.Injected(1_000_002), nd.Cancelled()])
def test_a_missing_or_wrong_failure_is_rejected(found):
    with pytest.raises(StressError, match="1000001"):
        compare_failure(found, failures.number(actor=0, label=1))


def test_each_failure_must_be_reported_and_no_other():
    reports, forecasts = failures.Reports(), [oracle.Forecast(failures={1, 2}, excused={2})]
    with pytest.raises(StressError, match=r"nobody was told of \[1000001\]"):
        reports.check(forecasts)
    reports.note(ExceptionGroup("", [failures.Injected(1_000_001)]))
    reports.check(forecasts)
    reports.note(failures.Injected(1_000_003))
    with pytest.raises(StressError, match=r"\[1000003\] should never have happened"):
        reports.check(forecasts)


def test_a_program_is_held_to_its_forecast(monkeypatch):
    def falsified(program):
        solo, relay = oracle.forecast(program)
        relay.checks[0] = attrs.evolve(relay.checks[0], values=relay.checks[0].values + 1)
        return solo, relay

    monkeypatch.setattr(performance, "forecast", falsified)
    outline = attrs.evolve(SMALL, episodes=0)
    complaint = watch(lambda: performance.perform(0, outline, [(Host(), 1)]), DEADLINE)
    assert "wrong result: 36 of 36 elements differ" in complaint


# Leaks.


def test_leaks_are_found():
    run = run_python("""
        import threading
        from ndflow._stress import StressError
        from ndflow._stress.leaks import Baseline

        def report(kept):
            try:
                baseline.check(patience=0)
            except StressError as error:
                print(str(error).splitlines()[0])

        baseline = Baseline()
        report(None)
        report(nd.ones(1000))
        report([nd.engine.Var() for _ in range(1000)])
        report([object() for _ in range(1_000_000)])
        release = threading.Event()
        report(nd.push(release.wait))
        release.set()
    """)
    expected = ["more bytes", "'Variable': 1000", "more blocks", "still pending"]
    lines = run.stdout.splitlines()
    assert len(lines) == len(expected), run.stdout + run.stderr
    assert all(text in line for text, line in zip(expected, lines, strict=True))
