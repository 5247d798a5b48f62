"""Seeded random programs, run on ndflow and on NumPy with plain Python control flow."""

import random

import numpy as np
import pytest

import ndflow as nd
from tests.helpers import Gate, assert_same, plain


class Writer:
    """Writes a program over 2n by 2n integer matrices, and n by n views of them.

    Integers wrap around alike everywhere, so the results must be exactly equal.
    """

    def __init__(self, seed, n):
        self.random = random.Random(seed)
        self.n = n
        self.lines = []
        self.names = 0

    def view(self, matrices):
        def axis():
            start = self.random.randint(0, self.n)
            return self.random.choice([f"{start}:{start + self.n}", "::2", "1::2", "::-2"])

        turn = self.random.choice(
            ["", "", ".T", "[::-1]", f".reshape(-1).reshape({2 * self.n}, -1)"]
        )
        matrix = self.random.choice(matrices)
        return f"{matrix}{turn}[{axis()}, {axis()}]"

    def expression(self, matrices, views, depth=2):
        if depth == 0 or self.random.random() < 0.2:
            return self.random.choice([*views, *[self.view(matrices)] * (1 + len(views))])
        a, b = (self.expression(matrices, views, depth - 1) for _ in range(2))
        return self.random.choice(
            [
                f"({a} + {b})",
                f"({a} * {b} - 3)",
                f"xp.maximum({a}, {b}.T)",
                f"xp.where({a} > {b}, {a}, 1)",
                f"({a} ^ {b}[0])",
                f"({a} + {b}[{a}[:, 0] % 2 == 0].sum(0))",
                f"(xp.sort({a}, 0) - {b}[1, 0])",
            ]
        )

    def block(self, count, matrices, indent="", depth=0):
        """Write statements, and return an expression over what they leave behind."""
        views = []
        for _ in range(count):
            self.names += 1
            name, value = f"v{self.names}", self.expression(matrices, views)
            target = self.random.choice([*views, self.view(matrices), self.view(matrices)])
            choices = [
                f"{target}[...] = {value}",
                f"{target}[...] += {value}",
                f"xp.subtract({value}, 1, out={target})",
                f"{target}[{value} % 3 == 0] = {self.names}",
                f"{target}[[1, 0]] = {value}[:2]",
                f"{name} = {value}",
                f"{name} = {target}",
            ]
            if not indent:
                choices += [f"hold({target})", "release()"]
            if depth and self.random.random() < 0.35:
                self.control(name, value, matrices, indent, depth - 1)
                views.append(name)
                continue
            statement = self.random.choice(choices)
            self.lines.append(indent + statement)
            views += [name] * statement.startswith(f"{name} =")
        return self.expression(matrices, views, 1) + "".join(f" + {name}" for name in views)

    def control(self, name, value, matrices, indent, depth):
        def function(header, matrices, returned, first="pass"):
            self.lines += [f"{indent}def {header}:", f"{indent}    {first}"]
            result = self.block(2, matrices, indent + "    ", depth)
            self.lines.append(f"{indent}    return {returned.format(result)}")

        kind = self.random.choice(["cond", "foreach", "while_loop"])
        state, start = f"{name}_state", self.random.choice(matrices)
        following = self.random.choice([state, f"{state} + 1", f"{state}.T.copy()"])
        if kind == "cond":
            function(f"{name}_then()", matrices, "{}")
            function(f"{name}_else()", matrices, "{}")
            call = f"control.cond({value}[0, 0] % 2, {name}_then, {name}_else)"
            self.lines.append(f"{indent}{name} = {call}")
            return
        if kind == "foreach":
            returned = f"{{}} + row, ({following},)"
            function(
                f"{name}_body(row, states)", [*matrices, state], returned, f"({state},) = states"
            )
            call = f"control.foreach({name}_body, {value}[:2], ({start},))"
        else:
            function(f"{name}_body({state}, i)", [*matrices, state], f"{{}}, ({following}, i + 1)")
            call = f"control.while_loop(lambda s, i: i < 2, {name}_body, ({start}, 0))"
        self.lines.append(f"{indent}{name}, finals = {call}")
        self.lines.append(f"{indent}{name} = {name}.sum(0) + {self.view(['finals[0]'])}")


def check(seed, n, statements, depth):
    writer = Writer(seed, n)
    result = writer.block(statements, ["a", "b", "c"], depth=depth)
    source = "\n".join([*writer.lines, f"results = [a, b, c, {result}]"])
    hosts = dict(
        zip("abc", np.random.default_rng(seed).integers(-9, 9, (3, 2 * n, 2 * n)), strict=True)
    )
    gates = [Gate()]

    def release():
        gates.pop().open()
        gates.append(Gate())

    ours = {name: nd.array(host) for name, host in hosts.items()}
    ours |= {"xp": nd, "control": nd, "hold": lambda x: gates[0].hold(x), "release": release}
    try:
        exec(source, ours)
    finally:
        release()
    theirs = hosts | {"xp": np, "control": plain, "hold": lambda x: None, "release": lambda: None}
    exec(source, theirs)
    assert_same(ours["results"], theirs["results"])


@pytest.mark.parametrize("seed", range(25))
def test_views_and_in_place_writes(any_engine, seed):
    check(seed, n=3, statements=40, depth=0)


@pytest.mark.parametrize("seed", range(3))
def test_views_and_in_place_writes_in_native_code(any_engine, seed):
    check(seed, n=259, statements=20, depth=0)


@pytest.mark.parametrize("seed", range(20))
def test_nested_control_flow(any_engine, seed):
    check(seed, n=3, statements=8, depth=3)


@pytest.mark.parametrize("seed", range(2))
def test_nested_control_flow_in_native_code(any_engine, seed):
    check(seed, n=259, statements=5, depth=2)
