import inspect

import hypothesis
import pytest

import ndflow as nd
from ndflow.engine._scheduler import scheduler
from ndflow.engine._settings import settings
from ndflow.engine._waits import waits_for_all
from tests.helpers import DEADLINE, Gate

hypothesis.settings.register_profile("untimed", deadline=None, derandomize=True)
hypothesis.settings.load_profile("untimed")


@pytest.fixture(autouse=True)
def clean_engine():
    """Fail a test that leaves work stuck or a failure unread, and put the settings back."""
    before = {name: getattr(settings, name) for name in inspect.signature(nd.configure).parameters}
    yield
    try:
        for wait in waits_for_all("teardown"):
            wait.block(DEADLINE)
    except TimeoutError:
        stuck = [(operation.name, operation.site) for operation in scheduler.pending]
        pytest.exit(f"Work is stuck, so every later test would hang: {stuck[:5]}")
    try:
        nd.waitall()
    finally:
        nd.configure(**before)


@pytest.fixture(params=["threaded", "one worker", "serial"])
def any_engine(request):
    nd.configure(
        engine="serial" if request.param == "serial" else "threaded",
        workers=1 if request.param == "one worker" else 4,
    )


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()
