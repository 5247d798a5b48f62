"""Seeded random programs, as source text.

A program gets `xp`, which is ndflow or the model, and `io`, which is an actor or the oracle. It
defines two functions. Every actor runs `solo` on arrays of its own. `relay` runs once, on shared
arrays: it yields after each statement, and whichever actor takes the next turn resumes it.
"""

from __future__ import annotations

import itertools
import linecache
import random
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from ndflow._stress.expressions import Expressions, Place
from ndflow._stress.workloads import picks

_FILENAME = "<stress program>"
_STORM_STEPS = 400


@attrs.frozen
class Outline:
    """The size of a program. An episode is a run of statements, and a check of their results."""

    n: int
    episodes: int
    statements: int
    depth: int  # of control flow
    sweeps: int = 0
    storms: int = 0


@attrs.frozen
class Program:
    source: str
    solo: Callable[[Any, Any], Coroutine[Any, Any, None]]
    relay: Callable[[Any, Any, list[Any]], Iterator[None]]


def write_program(seed: int, outline: Outline) -> Program:
    source = _Writer(random.Random(seed), outline).source()
    # So that tracebacks, the notes of failures and `dump` can quote its lines.
    linecache.cache[_FILENAME] = len(source), None, source.splitlines(keepends=True), _FILENAME
    namespace: dict[str, Any] = {"picks": picks}
    exec(compile(source, _FILENAME, "exec"), namespace)
    return Program(source, namespace.pop("solo"), namespace.pop("relay"))


class _Writer:
    def __init__(self, chance: random.Random, outline: Outline) -> None:
        self._chance = chance
        self._outline = outline
        self._expressions = Expressions(chance, outline.n)
        self._numbers = itertools.count(1)
        self._lines: list[str] = []
        self._indent = ""

    def source(self) -> str:
        with self._suite("async def solo(xp, io)"):
            self._line(f"a, b, c = {self._matrix()}, {self._matrix()}, {self._matrix()}")
            self._line("u, v, w = io.variable(), io.variable(), io.variable()")
            parts = [self._episode] * self._outline.episodes
            parts += [self._sweep] * self._outline.sweeps + [self._storm] * self._outline.storms
            self._chance.shuffle(parts)
            for part in parts:
                part()
        with self._suite("def relay(xp, io, results)"):
            self._line(f"a, b = {self._matrix()}, {self._matrix()}")
            place = Place(["a", "b"], depth=min(self._outline.depth, 1), waits=False)
            for _ in range(self._outline.statements):
                self._line("yield")
                self._statement(place)
            self._line(f"results += [{', '.join(place.matrices + place.names)}]")
        return "\n".join(self._lines) + "\n"

    # Text.

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    @contextmanager
    def _suite(self, header: str) -> Iterator[None]:
        self._line(f"{header}:")
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def _name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def _data(self, *shape: int) -> str:
        return f"io.data({self._chance.randrange(1 << 30)}, {shape})"

    def _matrix(self) -> str:
        return self._data(2 * self._outline.n, 2 * self._outline.n)

    # Episodes.

    def _episode(self) -> None:
        failures = self._chance.random() < 0.35
        place = Place(
            ["a", "b", "c"],
            variables=["u", "v", "w"],
            depth=self._outline.depth,
            scopes=2,
            failures=failures,
            clears=failures and self._chance.random() < 0.6,
        )
        self._block(place, self._outline.statements)
        self._line(f"await io.check({', '.join(place.names + place.matrices + place.variables)})")
        if place.clears:
            self._line("io.clear(a, b, c)")
            self._line("await io.check(a, b, c)")
        if place.failures:
            # Left alone, failures would spread until nothing ran any more.
            for matrix in place.matrices:
                self._line(f"{matrix}[...] = {self._matrix()}")
            self._line("io.clear(u, v, w)")

    def _sweep(self) -> None:
        """Use hundreds of regions of one array at once, mixed with reads of all of it."""
        choose = self._chance.choice
        count = choose([40, 150, 400])
        grid, part = choose(
            [
                (self._data(count, 3), "g[{0}]"),
                (self._data(3, count), "g[:, {0}]"),
                (self._data(count, 2), "g[: {0} + 1]"),
                (self._data(2, count), "g[:, {0} :]"),
                (self._data(count + 2, 2), "g[{0} : {0} + 3]"),
                (self._data(count, 4), "g.reshape(-1)[{0} * 3 : {0} * 3 + 5]"),
                (self._data(count // 5, 20), "g[{0} // 10 * 2 :, {0} % 10 * 2 :][:2, :2]"),
            ]
        )
        here, other = part.format("i"), part.format("j")
        self._line(f"g, total = {grid}, {self._data(1)}")
        self._line(f"io.hold({choose(['[], [g]', '[g], []', f'[], [{part.format(9)}]'])})")
        with self._suite(f"for step in range({count})"):
            self._line(f"i = step * {choose([1, 1, -1, 7, 37])} % {count}")
            self._line(f"j = (i + {choose([1, 7, -1])}) % {count}")
            self._line(
                choose(
                    [
                        f"{here}[...] += step",
                        f"{here}[...] = {other}.sum() + step",
                        f"io.push([{other}], [{here}], step)",
                        f"{here}[...] = step; total = total * 3 + {other}.sum()",
                    ]
                )
            )
            with self._suite(f"if step % {choose([3, 17, 61, 301])} == 2"):
                self._line("total = total * 3 + g.sum()")
            if self._chance.random() < 0.2:
                with self._suite(f"if step % 29 == {self._chance.randrange(29)}"):
                    self._line(f"io.misindex({here}, {next(self._numbers)})")
        self._line("await io.check(total, g)")

    def _storm(self) -> None:
        """Run a long random graph of the cheapest operations, on `Var`s or on whole arrays."""
        choose = self._chance.choice
        count = choose([3, 8, 32])
        on_arrays = self._chance.random() < 0.6
        item = f"io.data(i, ({choose([4, 4, 600])},))" if on_arrays else "io.variable()"
        self._line(f"s = [{item} for i in range({count})]")
        picks = f"picks({self._chance.randrange(1 << 30)}, {count}, {_STORM_STEPS})"
        with self._suite(f"for step, (i, j, k) in enumerate({picks})"):
            with self._suite(f"if step % {choose([50, 200, _STORM_STEPS])} == 0"):
                self._line("io.hold([], [s[j]])")
            with self._suite(f"if step % 200 == {choose([1, 10, 150])}"):
                self._line("await io.check(s[j])")
            if on_arrays:
                self._line("s[i] = (s[j] * 3 ^ s[k]) + step")
                self._line("s[j] += s[k] - s[i]")
            else:
                self._line("io.push([s[j], s[k]][: step % 3], [s[i]], step)")
        self._line("await io.check(*s)")

    # Statements.

    def _block(self, place: Place, count: int) -> None:
        for _ in range(count):
            self._statement(place)

    def _statement(self, place: Place) -> None:
        eager = not place.captured
        waits = eager and place.waits
        weights: dict[Callable[[Place], None], float] = {
            self._write: 10,
            self._bind: 4,
            self._control: (2 if eager else 4) * (place.depth > 0),
            self._push: 5 * eager,
            self._fail: 1.5 * place.failures,
            self._clear: 2 * (place.clears and eager and not place.cancelled),
            self._hold: 3 * waits,
            self._share: 4 * waits,
            self._wait: 1.5 * waits,
            self._scope: 0.8 * (waits and place.scopes > 0),
        }
        self._chance.choices(list(weights), list(weights.values()))[0](place)

    def _write(self, place: Place) -> None:
        self._line(self._expressions.write(place))

    def _bind(self, place: Place) -> None:
        name, value = self._name("x"), self._expressions.value(place)
        if self._chance.random() < 0.5:
            self._line(f"{name} = {self._expressions.target(place)}")
        else:
            self._line(f"{name} = {value} + 1")  # Never a view, which might be a read-only one.
        place.names.append(name)

    def _items(self, place: Place, *, variables: bool = True) -> str:
        """Return the reads and the writes of a function."""
        chance, expressions = self._chance, self._expressions
        reads = [expressions.source(place) for _ in range(chance.randrange(3))]
        writes = [expressions.target(place)]
        if variables and place.variables and chance.random() < 0.6:
            first, *others = chance.sample(place.variables, chance.randint(1, 3))
            if chance.random() < 0.5:
                reads, writes = [], []
            reads, writes = others + reads, [first, *writes]
        return f"[{', '.join(reads)}], [{', '.join(writes)}]"

    def _push(self, place: Place, failure: str = "") -> None:
        # What a function pushes in turn belongs to its scope, and would be dropped with it.
        manner = self._chance.choice(["plain", "async", "plain" if place.cancelled else "nested"])
        self._line(f"io.push({self._items(place)}, {next(self._numbers)}, {manner!r}{failure})")

    def _fail(self, place: Place) -> None:
        target, label = self._expressions.target(place), next(self._numbers)
        result = f"io.fail_if_odd({self._expressions.value(place)}, {label})"
        kind = self._chance.randrange(3 if place.captured else 4)
        if kind == 0:
            self._line(f"io.misindex({target}, {label})")
        elif kind == 1:
            self._line(f"{target}[...] = {result}")
        elif kind == 2:
            self._line(result)  # Nobody reads it, so only a scope or `waitall` can report it.
        else:
            self._push(place, ", fails=True")

    def _clear(self, place: Place) -> None:
        items = [self._expressions.target(place), *place.matrices, *place.variables]
        self._line(f"io.clear({self._chance.choice(items)})")

    def _hold(self, place: Place) -> None:
        item = self._chance.choice([self._expressions.target(place), *place.matrices])
        self._line(f"io.hold({self._chance.choice([f'[], [{item}]', f'[{item}], []'])})")

    def _share(self, place: Place) -> None:
        # A later turn, outside the scope, could find that its input had been dropped.
        turn = "io.count()" if place.cancelled else "io.take_turn()"
        self._line(self._chance.choice([turn, turn, "io.count()", "io.paint()"]))

    def _wait(self, place: Place) -> None:
        borrowed = self._items(place, variables=False)
        choices = [
            f"await io.check({self._expressions.value(place)})",
            f"await io.borrow({borrowed}, {next(self._numbers)})",
            "await io.inspect_commons()",
            "await io.pause()",
            "io.release()",
        ]
        self._line(self._chance.choice(choices))

    # Scopes.

    def _scope(self, place: Place) -> None:
        ending = self._chance.choice(["normal", "normal", "cancel", "remote", "raise", "timeout"])
        inside = attrs.evolve(place, names=[*place.names], scopes=place.scopes - 1)
        if ending == "normal":
            with self._suite("async with io.scope('normal')"):
                self._block(inside, 4)
            place.names = inside.names
            return
        # Writes to outside arrays must all happen, so no loop, which would stop, may feed them.
        # Loops work on a matrix that is made inside, and that nothing else reads.
        spared = attrs.evolve(inside, cancelled=True, loops=False)
        matrix = self._name("m")
        dropped = attrs.evolve(
            spared,
            matrices=[matrix],
            names=[],
            read_only=place.matrices + place.read_only,
            variables=[],
            loops=True,
        )
        with self._suite(f"async with io.scope({ending!r}) as scope{place.scopes}"):
            self._hold(spared)
            self._line(f"{matrix} = {self._chance.choice(place.matrices)} + 1")
            for _ in range(6):
                self._statement(self._chance.choice([spared, dropped]))
            if self._chance.random() < 0.3:
                self._line("io.spin()")
            if ending == "cancel":
                self._line(f"io.cancel(scope{place.scopes})")
                self._write(place)  # Its temporaries are spared only once the write is pushed.
        made = [matrix, *dropped.names, *spared.names[len(place.names) :]]
        self._line(f"await io.check({', '.join(made)}, may_be_dropped=True)")

    # Control flow.

    def _control(self, place: Place) -> None:
        name, value = self._name("x"), self._expressions.value(place)
        start = self._chance.choice(place.matrices)
        if place.clears and not place.captured:
            # It must start. If not, what can be cleared of its overlapping writes is unspecified.
            start = self._matrix()
            value = self._expressions.view([start])
        kind = self._chance.choice(["cond", "foreach", "while_loop"]) if place.loops else "cond"
        if kind == "cond":
            self._function(f"{name}_then()", place, [], "{}")
            self._function(f"{name}_else()", place, [], "{}")
            self._line(f"{name} = xp.cond({value}[0, 0] % 2, {name}_then, {name}_else)")
        else:
            self._loop(kind, name, value, start, place)
        place.names.append(name)

    def _loop(self, kind: str, name: str, value: str, start: str, place: Place) -> None:
        state = f"{name}_state"
        following = self._chance.choice([state, f"{state} + 1", f"{state}.T.copy()"])
        steps = 2 if place.captured else self._chance.randint(1, 3)
        if kind == "foreach":
            self._function(f"{name}_body(row, {state})", place, [state], f"{{}} + row, {following}")
            self._line(f"{name}, final = xp.foreach({name}_body, {value}[:{steps}], {start})")
        else:
            returned = f"{{}}, ({following}, i + 1)"
            self._function(f"{name}_body({state}, i)", place, [state], returned)
            arguments = f"lambda s, i: i < {steps}, {name}_body, ({start}, 0)"
            self._line(f"{name}, (final, _) = xp.while_loop({arguments})")
        self._line(f"{name} = {name}.sum(0) + {self._expressions.view(['final'])}")

    def _function(self, header: str, outer: Place, states: list[str], returned: str) -> None:
        place = attrs.evolve(
            outer, matrices=outer.matrices + states, names=[], depth=outer.depth - 1, captured=True
        )
        with self._suite(f"def {header}"):
            self._block(place, 2)
            result = " + ".join([self._expressions.value(place, 1), *place.names])
            self._line(f"return {returned.format(result)}")
