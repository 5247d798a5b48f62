"""Seeded random loops, as machine code against a replay of their ops."""

import random
import textwrap
import warnings
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

import ndflow as nd
from ndflow.ops.control import loop
from ndflow.ops.native.loops import CpuLoop
from tests.helpers import DEADLINE, plain

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "i8", "u8", "f4", "f4", "f8", "f8", "f8"]
EXTENTS = 1, 1, 2, 3, 3, 4, 5, 6, 8, 9, 17, 35, 70
# These are exact, so that rounding never decides a branch or an index.
FORMULAS = """
A + B; A - B; A * B; A // B; A % B; A / 2; -A; abs(A); A < B; A >= B; A == B; A & B; A ^ B; ~A
xp.maximum(A, B); xp.minimum(A, B); xp.where(A, B, C); xp.clip(A, B, C); xp.sign(A); xp.floor(A)
xp.isnan(A); xp.logical_or(A, B); xp.zeros_like(A); xp.ones_like(A) + B; A.copy(); A.astype(TYPE)
A + NUMBER; A < NUMBER; NUMBER * A; A; A; A.reshape(-1); A.reshape(2, -1); xp.flip(A)
xp.broadcast_to(A, B.shape); A @ B; A @ B; A @ A.T; A.T @ A; xp.stack([A, B]) @ C
xp.concat([A, B], axis=AXIS); xp.stack([A, B, A], axis=AXIS); A.sum(AXIS); A.sum(); A.sum((0, -1))
A.max(AXIS); A.min(AXIS, keepdims=True); A.argmax(AXIS); A.argmin(); A.any(AXIS); A.all()
xp.take(A, xp.arange(3) * NUMBER, AXIS); A[B.argmax(AXIS)]; A[..., B.argmin(0)]; A[[1, 0], i]
A[xp.arange(2)[:, None], xp.arange(3) - i]; A[[0], ..., [-1, 0]]; xp.take(A, B > 1)
(A % 3).prod(AXIS); A.sum(AXIS, dtype=TYPE); xp.floor(A.mean(AXIS) + 0.013)
"""
NUMBERS = (
    "i; i; -i; i - 2; i * 40; i % 3; i // 2; i / 2; i > 1; 6 // (i - 3); 1; 3; -2; 0.5; i ** 2"
)
INDICES = "0; -1; i; i % 2; -1 - i; i - 1; :; :; ::-1; 1:; :-1; ::2; ::-2; 1:3; None; ..."


def options(text):
    return [option.strip() for option in text.strip().replace("\n", ";").split(";")]


class Author:
    """Writes a loop line by line, keeping the lines that NumPy accepts at its first step."""

    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), np.random.default_rng(seed)
        self.extents = self.random.choices(EXTENTS, k=2) + [0] * (seed % 7 == 0)
        self.dtypes = self.random.choices(DTYPES, k=2)
        self.hosts = {name: self.array() for name in ("a", "b", "p", "q")}
        self.hosts["data"] = self.array(self.random.choice([1, 2, 3, 5, 9]))
        self.count = 0

    def array(self, *leading):
        shape = *leading, *self.random.choices(self.extents, k=self.random.choice([0, 1, 2, 2]))
        host = np.array(self.generator.integers(-3, 5, shape)).astype(self.pick(self.dtypes))
        if host.size and host.dtype.kind == "f" and self.random.random() < 0.2:
            host.flat[self.random.randrange(host.size)] = self.pick([np.nan, np.inf])
        return host

    def pick(self, choices):
        return self.random.choice(options(choices) if isinstance(choices, str) else choices)

    def operand(self, names, among=None):
        name = self.pick(among or [x for x in names if x not in ("xp", "flow", "i")])
        key = ", ".join(self.pick(INDICES) for _ in range(self.pick([1, 1, 2])))
        if self.random.random() < 0.05:
            key = f"{self.pick(list(names)[3:])}.argmax()"
        return self.pick([name, name, f"{name}.T", f"{name}[{key}]", f"{name}[{key}]"])

    def formula(self, names):
        text = self.pick(FORMULAS).replace("NUMBER", "({number})").replace("AXIS", "{axis}")
        for word in "TYPE", "A", "B", "C":
            text = text.replace(word, f"{{{word.lower()}}}")
        operands = {letter: self.operand(names) for letter in "abc"}
        dtype = repr(self.pick([*self.dtypes, "f8", "?"]))
        return text.format(
            number=self.pick(NUMBERS), axis=self.pick([0, 1, -1]), type=dtype, **operands
        )

    def line(self, names, depth):
        self.count += 1
        new, luck = f"t{self.count}", self.random.random()
        if luck < 0.3:
            target = self.operand(names, [x for x in list(names)[3:] if x[0] != "x"])
            value = self.pick([self.formula(names), self.operand(names), self.pick(NUMBERS)])
            key = self.pick("...; ...; ...; [0, -1, 0]; ..., xp.arange(2) + i; [0], i")
            return f"{target}[{key}] {self.pick('=; =; +=; *=')} {value}"
        if luck < 0.85 or depth == 2:
            return f"{new} = {self.formula(names)}"
        first, second = self.operand(names), self.operand(names)
        if luck < 0.93:
            arms = [self.block(dict(names), 2, depth + 1) for _ in range(2)]
            test = self.pick(["i % 2", "i > 1", f"({second} > 1).any()"])
            return (
                f"def then():\n{arms[0]}\n    return {first}\n"
                f"def otherwise():\n{arms[1]}\n    return xp.flip({first})\n"
                f"{new} = flow.cond({test}, then, otherwise)"
            )
        row, state = f"x{self.count}", f"s{self.count}"
        inner = {**names, row: eval(first, {}, names)[0], state: np.array(eval(second, {}, names))}
        return (
            f"def inner({row}, {state}):\n{self.block(inner, 3, depth + 1)}\n"
            f"    return {self.pick(list(inner)[-3:])}, {self.successor(inner, state)}\n"
            f"{new}, u{new} = flow.foreach(inner, {first}, {second})"
        )

    def successor(self, names, state):
        kinds = {x: (names[x].shape, names[x].dtype) for x in list(names)[3:]}
        chosen = self.pick([x for x in kinds if kinds[x] == kinds[state]])
        return self.pick([state, f"{chosen}.copy()", f"xp.flip({chosen}).copy()"])

    def block(self, names, length, depth=0):
        lines = []
        while len(lines) < length:
            try:
                line, trial = self.line(names, depth), dict(names)
                exec(line, trial)
            except (ArithmeticError, IndexError, TypeError, ValueError):
                continue
            new = {x: y for x, y in trial.items() if isinstance(y, np.ndarray | np.generic)}
            if all(y.size < 6000 and y.dtype != "f2" for x, y in new.items() if x not in names):
                names.update(new)
                lines.append(line)
        return textwrap.indent("\n".join(lines), "    ")

    def program(self):
        names = {"xp": np, "flow": plain, "i": 0}
        names |= {name: host.copy() for name, host in self.hosts.items()}
        rows = self.pick("data; data[::-1]; data[:, None]; data[::2]")
        names["x"] = eval(rows, {}, names)[0]
        body = self.block(names, self.random.randrange(2, 9))
        outputs = ", ".join(list(names)[9:] or ["x"])
        states = f"(i + 1, {self.successor(names, 'a')}, {self.successor(names, 'b')})"
        loop = f"flow.foreach(step, {rows}, (0, a, b))"
        if self.random.random() < 0.3:
            step = f"lambda i, *rest: step({rows}[i], (i, *rest))"
            loop = f"flow.while_loop(lambda i, *_: i < len({rows}), {step}, (0, a, b))"
        step = f"def step(x, states):\n    i, a, b = states\n{body}\n"
        step += f"    return ({outputs},), {states}\nreturn {loop}"
        return f"def run(xp, flow, a, b, p, q, data):\n{textwrap.indent(step, '    ')}"


def outcome(source, hosts, seed, *, native):
    """Return what each result and closure holds or raises, and whether a kernel ran."""
    nd.configure(native=native)
    names, arrays, found = {}, list(map(nd.array, hosts)), []
    exec(source, names)

    def run():
        return names["run"](nd, nd, *arrays)

    # A compiled function has its foreach in a group. Untraced, the driver itself launches kernels.
    spy = mock.patch.object(CpuLoop, "_launch", autospec=True, side_effect=CpuLoop._launch)
    # All that a step needs of the last one must outlive a launch.
    short = mock.patch.object(
        CpuLoop, "most_steps", property(lambda _: 2, lambda *_: None), create=True
    )
    with nd.tracing() if seed % 3 else nullcontext(), spy as launch, short:
        try:
            outputs, states = nd.compile(run)() if seed % 2 else run()
        except (ArithmeticError, IndexError, TypeError, ValueError) as refusal:
            return [repr(refusal)], False
        for array in *outputs, *states, *arrays:
            try:
                array.wait_to_read(DEADLINE)
                found.append(array.asnumpy())
            except (ArithmeticError, IndexError, ValueError) as error:
                found.append(repr(error))
    return found, launch.called


def check(seed):
    author = Author(seed)
    with warnings.catch_warnings(action="ignore"):
        source = author.program()
    expected, _ = outcome(source, author.hosts.values(), seed, native=False)
    found, is_native = outcome(source, author.hosts.values(), seed, native=True)
    for left, right in zip(found, expected, strict=True):
        message = f"seed {seed}:\n{source}"
        if isinstance(right, np.ndarray) and right.dtype.kind == "f" and not isinstance(left, str):
            np.testing.assert_allclose(left, right, 1e-5, err_msg=message, strict=True)
        else:
            np.testing.assert_array_equal(left, right, message, strict=True)
    return is_native


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_a_kernel_gives_what_a_replay_does(first, monkeypatch):
    monkeypatch.setattr(loop, "_OPS_WORTH_A_KERNEL", 0)
    assert sum(map(check, range(first, first + 10))) >= 3
