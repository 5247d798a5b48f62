"""The fixed point: one pass that serves shapes, dtypes and storage types.

What is known of a slot only grows, and a link is applied again only when one of its slots has
changed. Links are visited in sweeps, forward and backward by turns, so a chain takes one sweep in
either direction.

That alone cannot show that a `while_loop` variable keeps an extent, since each step's would wait
for the one before. So once nothing more follows, it is tried by induction: assume the initial
extents, see which ones a step gives back, and keep those.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ndflow.engine._site import describe
from ndflow.ops.control.binding import SignatureError
from ndflow.ops.graphs.aspects import Aspect, Shapes, Weak
from ndflow.ops.graphs.network import Link, Loop, Variable
from ndflow.ops.inference import Known

_MOST_NAMED = 4
_MOST_SIDES = 8
_STEPS = "the list of steps"


class Cause(NamedTuple):
    """Why something is known: the link that said so, and some of the inputs behind it."""

    link: Link | None
    names: tuple[str, ...]


class Solver:
    def __init__(self, aspect: Aspect, names: Mapping[int, str]) -> None:
        self._aspect = aspect
        self._network = aspect.network
        self._names = names
        self._facts = aspect.recorded()
        self._causes = [Cause(None, ())] * len(self._facts)
        self._trail: list[tuple[int, Any, Cause]] = []  # to undo what was only tried
        for slot, name in names.items():
            if self._facts[slot] is not None:
                self._causes[slot] = Cause(None, (name,))

    def solve(self, given: Mapping[int, Any]) -> Known:
        """Return what is known of every slot, once the named inputs are as `given`."""
        for slot, fact in given.items():
            name, declared = self._names[slot], self._facts[slot]
            try:
                self._learn(slot, fact, Cause(None, (name,)))
            except (TypeError, ValueError):
                raise SignatureError(
                    f"input {name!r} must have {self._aspect.noun} {declared}, got {fact}"
                ) from None
            try:
                self._aspect.check(slot, fact)
            except ValueError as error:
                raise SignatureError(f"input {name!r}: {error}") from None
        self._settle(range(len(self._network.links)))
        for link, slot, fact in self._aspect.defaults():
            if self._facts[slot] is None:
                self._trail.clear()
                try:
                    self._settle(self._learn(slot, fact, Cause(link, ())))
                except SignatureError:  # A default is no reason for a conflict.
                    self._undo(0)
        return self._facts

    def _learn(self, slot: int, fact: Any, cause: Cause) -> Collection[int]:
        """Add to what is known of a slot, and return the links to apply again."""
        known = self._facts[slot]
        merged = (
            known if fact is None else fact if known is None else self._aspect.merge(known, fact)
        )
        if merged is known:
            return ()
        self._trail.append((slot, known, self._causes[slot]))
        self._facts[slot], self._causes[slot] = merged, cause
        return self._network.watchers[slot]

    def _undo(self, length: int) -> None:
        while len(self._trail) > length:
            slot, self._facts[slot], self._causes[slot] = self._trail.pop()

    def _settle(self, woken: Iterable[int], inside: Loop | None = None) -> None:
        """Apply links until nothing more follows: all of them, or those `inside` a loop's body."""
        loops: list[int] = []  # a heap of those that have learnt something since their induction
        waiting: set[int] = set()
        while True:
            for loop in self._propagate(woken, inside):
                if loop.number not in waiting:
                    waiting.add(loop.number)
                    heapq.heappush(loops, loop.number)
            if not loops:
                return
            waiting.remove(number := heapq.heappop(loops))
            woken = self._induce(self._network.loops[number])

    def _propagate(self, woken: Iterable[int], inside: Loop | None) -> set[Loop]:
        """Return the inner loops that the links applied belong to."""
        links = self._network.links
        scope = inside.body if inside else range(len(links))
        queued = {number for number in woken if number in scope}
        # A place is a sweep, and the link's number, negated in the backward sweeps.
        agenda = sorted((0, number) for number in queued)
        touched: set[Loop] = set()
        while agenda:
            sweep, place = heapq.heappop(agenda)
            queued.remove(abs(place))
            link = links[abs(place)]
            loop = link.loop
            while loop and loop is not inside and loop not in touched:
                touched.add(loop)
                loop = loop.outer
            sign = -1 if sweep % 2 else 1
            for number in self._apply(link):
                if number not in queued and number in scope:
                    queued.add(number)
                    is_ahead = sign * number > place
                    heapq.heappush(
                        agenda, (sweep, sign * number) if is_ahead else (sweep + 1, -sign * number)
                    )
        return touched

    def _apply(self, link: Link) -> list[int]:
        facts = [self._facts[slot] for slot in link.slots]
        try:
            learnt = getattr(self._aspect, link.relation)(link, facts)
        except (TypeError, ValueError, IndexError, ArithmeticError) as error:
            raise self._conflict(link, facts, str(error)) from None
        except Exception as error:
            if not link.call.op.is_opaque:
                raise
            raise self._conflict(link, facts, f"its rule raised {error!r}") from error
        woken: list[int] = []
        cause = None
        for position, (slot, known, fact) in enumerate(zip(link.slots, facts, learnt, strict=True)):
            if fact is None or fact is known:
                continue
            cause = cause or Cause(link, self._inputs_behind(link.slots))
            try:
                woken += self._learn(slot, fact, cause)
            except (TypeError, ValueError):
                role = _roles(link)[position] or _STEPS
                problem = f"{role} would have {self._aspect.noun} {fact}, not {self._facts[slot]}"
                raise self._conflict(link, facts, problem) from None
        return woken

    def _induce(self, loop: Loop) -> list[int]:
        """Learn what holds of a loop's variables at every step, and return the links to apply."""
        aspect, facts = self._aspect, self._facts
        guesses = {
            variable: guess
            for variable in loop.variables
            if (guess := aspect.guess(variable, facts[variable.initial], facts[variable.parameter]))
            is not None
        }
        is_first_step = True
        while guesses:
            try:
                after = self._step(loop, guesses)
            except SignatureError:
                if not isinstance(aspect, Shapes):
                    return []
                if not any(0 in guess for guess in guesses.values()):
                    if is_first_step:
                        raise
                    return []
                # As at capture: a body may well be guarded against empty arrays.
                after = {v: tuple(n or None for n in guess) for v, guess in guesses.items()}
                if any(0 in (facts[variable.parameter] or ()) for variable in guesses):
                    return []
            widened = {v: aspect.widen(g, after[v], facts[v.parameter]) for v, g in guesses.items()}
            if all(widened[v] is not None and widened[v] == guesses[v] for v in guesses):
                return self._assume({v: g for v, g in guesses.items() if type(g) is not Weak})
            guesses = {variable: guess for variable, guess in widened.items() if guess is not None}
            is_first_step = False
        return []

    def _step(self, loop: Loop, guesses: Mapping[Variable, Any]) -> dict[Variable, Any]:
        """Return what one step makes of variables that are as guessed. Nothing is kept."""
        length = len(self._trail)
        try:
            self._settle(self._assume(guesses), loop)
            return {variable: self._facts[variable.following] for variable in guesses}
        finally:
            self._undo(length)

    def _assume(self, guesses: Mapping[Variable, Any]) -> list[int]:
        return [
            number
            for variable, guess in guesses.items()
            for number in self._learn(variable.parameter, guess, self._causes[variable.initial])
        ]

    def _inputs_behind(self, slots: Iterable[int]) -> tuple[str, ...]:
        names = {name: None for slot in slots for name in self._causes[slot].names}
        return tuple(names)[:_MOST_NAMED]

    def _conflict(self, link: Link, facts: Known, problem: str) -> SignatureError:
        noun = self._aspect.noun
        steps = _STEPS if isinstance(self._aspect, Shapes) else ""
        roles = [role or steps for role in _roles(link)]
        sides = [
            f"  {role} has {noun} {fact}{self._why(slot)}"
            for role, slot, fact in zip(roles, link.slots, facts, strict=True)
            if role and fact is not None
        ]
        where = describe(link.call.op.name, link.call.where)
        lines = [f"a conflict of {noun}s in {where}", f"  {problem}", *sides[:_MOST_SIDES]]
        return SignatureError("\n".join(lines))

    def _why(self, slot: int) -> str:
        link, names = self._causes[slot]
        reasons = [f"input {name!r}" for name in names]
        if link is not None:
            path, line = link.call.where
            reasons.insert(0, f"'{link.call.op.name}' at {path}:{line}")
        return f", from {' and '.join(reasons)}" if reasons else ""


def _roles(link: Link) -> list[str]:
    if link.roles:
        return list(link.roles)
    outputs = link.call.op.num_outputs
    results = [f"result {i}" for i in range(outputs)] if outputs > 1 else ["the result"]
    return [*(f"operand {i}" for i in range(len(link.slots) - outputs)), *results]
