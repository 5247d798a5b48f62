"""A state machine over the scheduler's links, against a model that compares sets of cells.

Every operation starts when it may and ends when the machine says, as a turn does. So there are no
threads, and what has started must be exactly what the model says may start.
"""

import itertools

import hypothesis.strategies as st
import pytest
from hypothesis import settings
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ndflow.engine import _regions
from ndflow.engine._operation import FUNCTION, RUNNING, SERVICE, Operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import root_scope
from ndflow.engine._variable import Variable

SIDE = 6

ranges = st.integers(0, SIDE - 1).flatmap(
    lambda low: st.tuples(st.just(low), st.just(low + 1) | st.integers(low + 1, SIDE))
)
boxes = st.one_of(st.tuples(ranges, ranges), st.tuples(ranges, st.just((0, SIDE))), st.none())
roles = st.sampled_from([FUNCTION, SERVICE])
claims = st.lists(st.tuples(st.integers(0, 1), boxes, st.booleans()), min_size=1, max_size=2)


class Region:
    def __init__(self, variable, box):
        self.variable, self.ledger, self.box = variable, variable.ledger, box
        self.cells = set(itertools.product(*(range(*ends) for ends in box or [(0, SIDE)] * 2)))

    def meets(self, other):
        return self.variable is other.variable and not self.cells.isdisjoint(other.cells)


class Turn:
    def __init__(self, reads, writes, role):
        self.reads, self.writes = reads, writes
        self.abandoned = False
        self.operation = Operation(
            "turn", ("", 0), None, None, reads, writes, asynchronous=True, role=role
        )

    def conflicts_with(self, other):
        pairs = itertools.chain(
            itertools.product(self.writes, other.reads + other.writes),
            itertools.product(self.reads, other.writes),
        )
        return any(mine.meets(theirs) for mine, theirs in pairs)


class Bookkeeping(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.variables = [Variable(root_scope), Variable(root_scope)]
        self.turns = []

    def may_start(self, turn):
        return not any(map(turn.conflicts_with, self.turns[: self.turns.index(turn)]))

    def forget_abandoned(self):
        for turn in list(self.turns):
            if turn.abandoned and self.may_start(turn):
                self.turns.remove(turn)

    @rule(batch=st.lists(st.tuples(claims, roles), min_size=1, max_size=8))
    def push(self, batch):
        for drawn, role in batch:
            regions = [(Region(self.variables[i], box), writing) for i, box, writing in drawn]
            turn = Turn([r for r, w in regions if not w], [r for r, w in regions if w], role)
            self.turns.append(turn)
            scheduler.push(turn.operation)

    @precondition(lambda self: self.turns)
    @rule(data=st.data())
    def end_one_that_has_started(self, data):
        self.end(data.draw(st.sampled_from(list(filter(self.may_start, self.turns)))))

    @precondition(lambda self: self.turns)
    @rule(data=st.data())
    def withdraw_any(self, data):
        self.end(data.draw(st.sampled_from([turn for turn in self.turns if not turn.abandoned])))

    def end(self, turn):
        scheduler.atomically(scheduler.withdraw, turn.operation)
        # A function's writes keep their place until their turn has come. A wait's do not.
        turn.abandoned, turn.reads = True, []
        if turn.operation.role == SERVICE:
            turn.writes = []
        self.forget_abandoned()

    @invariant()
    def exactly_those_that_may_start_have(self):
        live = [turn for turn in self.turns if not turn.abandoned]
        started = [turn.operation.state == RUNNING for turn in live]
        assert started == list(map(self.may_start, live))

    def teardown(self):
        for turn in [turn for turn in self.turns if not turn.abandoned]:
            self.end(turn)
        for ledger in (variable.ledger for variable in self.variables):
            parts = (
                ledger.writer,
                ledger.readers,
                ledger.turns,
                ledger.parts_read,
                ledger.parts_written,
            )
            assert not any([ledger, *parts])
        assert not [other for other in scheduler.pending if other.name in ("turn", "join")]


@pytest.fixture(autouse=True)
def deep_trees(monkeypatch):
    monkeypatch.setattr(_regions, "FAN_OUT", 3)


TestBookkeeping = Bookkeeping.TestCase
TestBookkeeping.settings = settings(max_examples=100, stateful_step_count=30)
