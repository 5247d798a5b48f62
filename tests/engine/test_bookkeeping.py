"""A state machine over the scheduler's links, against a model that compares sets of cells.

Every operation is a turn, which starts when it may and ends when the machine says. So there are no
threads, and what has started must be exactly what the model says may start.
"""

import itertools

import hypothesis.strategies as st
import pytest
from hypothesis import settings
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ndflow.engine import _regions
from ndflow.engine._operation import RUNNING, SERVICE, Operation
from ndflow.engine._scheduler import scheduler
from ndflow.engine._scope import root_scope
from ndflow.engine._variable import Variable

SIDE = 6

ranges = st.integers(0, SIDE - 1).flatmap(
    lambda low: st.tuples(st.just(low), st.just(low + 1) | st.integers(low + 1, SIDE))
)
boxes = st.one_of(st.tuples(ranges, ranges), st.tuples(ranges, st.just((0, SIDE))), st.none())
claims = st.lists(st.tuples(st.integers(0, 1), boxes, st.booleans()), min_size=1, max_size=2)


class Region:
    def __init__(self, variable, box):
        self.variable, self.ledger, self.box = variable, variable.ledger, box
        self.cells = set(itertools.product(*(range(*ends) for ends in box or [(0, SIDE)] * 2)))

    def meets(self, other):
        return self.variable is other.variable and not self.cells.isdisjoint(other.cells)


class Turn:
    def __init__(self, reads, writes):
        self.reads, self.writes = reads, writes
        self.operation = Operation(
            "turn", ("", 0), None, None, reads, writes, asynchronous=True, role=SERVICE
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

    @rule(batch=st.lists(claims, min_size=1, max_size=8))
    def push(self, batch):
        for drawn in batch:
            regions = [(Region(self.variables[i], box), writing) for i, box, writing in drawn]
            turn = Turn([r for r, w in regions if not w], [r for r, w in regions if w])
            self.turns.append(turn)
            scheduler.push(turn.operation)

    @precondition(lambda self: self.turns)
    @rule(data=st.data())
    def end_one_that_has_started(self, data):
        self.end(data.draw(st.sampled_from(list(filter(self.may_start, self.turns)))))

    @precondition(lambda self: self.turns)
    @rule(data=st.data())
    def withdraw_any(self, data):
        self.end(data.draw(st.sampled_from(self.turns)))

    def end(self, turn):
        scheduler.atomically(scheduler.withdraw, turn.operation)
        self.turns.remove(turn)

    @invariant()
    def exactly_those_that_may_start_have(self):
        started = [turn.operation.state == RUNNING for turn in self.turns]
        assert started == list(map(self.may_start, self.turns))

    def teardown(self):
        for turn in list(self.turns):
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
