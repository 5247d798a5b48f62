"""Random expressions, as source text, over 2n by 2n integer matrices and n by n views of them.

Integers wrap around alike everywhere, so ndflow's results must equal NumPy's exactly.
"""

from __future__ import annotations

import random

import attrs


@attrs.define
class Place:
    """What the code at one point of a program may use."""

    matrices: list[str]
    names: list[str] = attrs.Factory(list)  # of n by n arrays, which may be views
    read_only: list[str] = attrs.Factory(list)  # more matrices
    variables: list[str] = attrs.Factory(list)  # of `Var`s
    depth: int = 0  # how many more levels of control flow may open
    scopes: int = 0  # and of scopes
    loops: bool = True
    failures: bool = False
    clears: bool = False  # whether `clear_error` is used
    captured: bool = False  # in a loop body or a branch
    waits: bool = True
    cancelled: bool = False  # in a scope that will be


class Expressions:
    def __init__(self, chance: random.Random, n: int) -> None:
        self._chance = chance
        self._n = n

    def view(self, matrices: list[str]) -> str:
        choose = self._chance.choice
        turn = choose(["", "", ".T", "[::-1]", f".reshape(-1).reshape({2 * self._n}, -1)"])
        return f"{choose(matrices)}{turn}[{self._half()}, {self._half()}]"

    def target(self, place: Place) -> str:
        if place.names and self._chance.random() < 0.3:
            return self._chance.choice(place.names)
        return self.view(place.matrices)

    def source(self, place: Place) -> str:
        if place.read_only and self._chance.random() < 0.4:
            return self.view(place.read_only)
        return self.target(place)

    def value(self, place: Place, depth: int = 2) -> str:
        if depth == 0 or self._chance.random() < 0.2:
            return self.source(place)
        a, b = self.value(place, depth - 1), self.value(place, depth - 1)
        # Whether picking no rows of a failed array fails is unspecified, so then one is picked.
        parity = f"{a}[0, 0] % 2" if place.failures else 0
        return self._chance.choice(
            [
                f"({a} + {b})",
                f"({a} * {b} - 3)",
                f"xp.maximum({a}, {b}.T)",
                f"xp.where({a} > {b}, {a}, 1)",
                f"({a} ^ {b}[0])",
                f"({a} + {b}[{a}[:, 0] % 2 == {parity}].sum(0))",
                f"(xp.sort({a}, 0) - {b}[1, 0])",
            ]
        )

    def write(self, place: Place) -> str:
        """Return a statement that writes in place."""
        target, value = self.target(place), self.value(place)
        return self._chance.choice(
            [
                f"{target}[...] = {value}",
                f"{target}[...] += {value}",
                f"xp.subtract({value}, 1, out={target})",
                f"{target}[{value} % 3 == 0] = {self._chance.randrange(1000)}",
                f"{target}[[1, 0]] = {value}[:2]",
            ]
        )

    def _half(self) -> str:
        start = self._chance.randint(0, self._n)
        return self._chance.choice([f"{start}:{start + self._n}", "::2", "1::2", "::-2"])
