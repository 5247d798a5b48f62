"""Values: what ops take and return. A `View` is of real memory, a `Placeholder` is captured.

Both are a window on a base. Where shapes are known, a chain of view ops collapses into one
`layout`; where they are not, the ops are kept as `steps`, to be worked out at run time. A value
never changes once it is in use, so threads share it freely.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from ndflow.ops.inference import DENSE
from ndflow.ops.registry import Call, ViewOp
from ndflow.ops.shapes import FixedShape, Shape, is_fixed
from ndflow.storage.device import Device
from ndflow.storage.layout import Layout
from ndflow.storage.pool import DType

Item = TypeVar("Item")


class Kind(enum.Enum):
    WRITABLE = enum.auto()
    READ_ONLY = enum.auto()
    SCALAR = enum.auto()  # an immutable 0-d snapshot, where NumPy has a scalar
    WEAK = enum.auto()  # a scalar that promotes as a Python number does; only in captured code


IMMUTABLE = (Kind.SCALAR, Kind.WEAK)


class Type(NamedTuple):
    """Only a symbol's dtype or storage type can be unknown, which is None."""

    shape: Shape
    dtype: DType
    device: Device
    stype: str = DENSE


class Step(NamedTuple):
    """A view op that is worked out at run time, and what is known of its result's shape."""

    call: Call
    shape: Shape


class Value:
    # The defaults describe the whole of the base; as class attributes they cost nothing to set.
    shape: Shape
    kind = Kind.WRITABLE
    layout: Layout | None = None
    steps: tuple[Step, ...] = ()
    operands: tuple[Value, ...] = ()  # the late inputs of all the steps, in order
    # If the steps only pick rows by late integers: the layout, but for its offset.
    geometry: Layout | None = None
    is_detached = False  # No gradient flows from it to its base.
    maker: object = None  # It keeps the base's node on the tape alive: see `autograd.tape`.

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def device(self) -> Device:
        raise NotImplementedError

    @property
    def stype(self) -> str:
        raise NotImplementedError

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype, self.device, self.stype)

    def base_shape(self) -> Shape:
        raise NotImplementedError

    def is_whole(self) -> bool:
        return self.layout is None and not self.steps

    def is_contiguous(self) -> bool:
        """Tell whether the elements are sure to lie in order, without gaps."""
        if self.geometry is not None:
            return self.geometry.is_contiguous()
        if self.layout is not None and not self.layout.is_contiguous():
            return False
        return all(
            isinstance(op, ViewOp) and op.keeps_contiguous(**attributes)
            for (op, attributes, *_), _ in self.steps
        )

    def clone(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        return other

    def with_kind(self, kind: Kind) -> Self:
        other = self.clone()
        other.kind = kind
        return other

    def detached(self) -> Self:
        other = self.clone()
        other.is_detached, other.maker = True, None
        return other

    def derive(self, call: Call, operands: Sequence[Value] = ()) -> Self | None:
        """Apply a view op. None means that this takes a contiguous copy first."""
        op = call.op
        assert isinstance(op, ViewOp)
        derived = self.clone()
        if op.read_only:
            derived.kind = Kind.READ_ONLY
        # A symbol may turn out to be sparse, and then has kernels for ops but none for layouts.
        if self.steps or operands or not is_fixed(self.shape) or self.stype is None:
            return self._add_step(derived, op, call, operands)
        layout = _derive_layout(op, self.shape, self.layout, **call.attributes)
        if layout is None:
            return None
        derived.shape = layout.shape
        whole = layout.shape == self.base_shape() and layout.offset == 0 and layout.is_contiguous()
        derived.layout = None if whole else layout
        return derived

    def _add_step(
        self, derived: Self, op: ViewOp, call: Call, operands: Sequence[Value]
    ) -> Self | None:
        (derived.shape,) = call.shapes([self.shape, *[value.shape for value in operands]])
        derived.steps = (*self.steps, Step(call.located(), derived.shape))
        derived.operands = (*self.operands, *operands)
        derived.geometry = None
        known = self.geometry if self.steps else self.layout
        fixed = is_fixed(derived.shape) and (known or not self.steps)
        if fixed and is_fixed(self.shape) and 0 not in self.shape:
            # Strides do not depend on which row is picked, so the first stands for all.
            attributes = call.bind([np.zeros((), int)] * call.late).attributes
            derived.geometry = _derive_layout(op, self.shape, known, **attributes)
            return None if derived.geometry is None else derived
        return None if op.needs_contiguous and not self.is_contiguous() else derived


@functools.lru_cache(maxsize=4096, typed=True)
def _derive_layout(
    op: ViewOp, source: FixedShape, layout: Layout | None, /, **attributes: Any
) -> Layout | None:
    (result,) = Call(op, attributes).shapes([source])
    return op.kernel(layout or Layout.contiguous(source), result, **attributes)


def with_operands(
    steps: Sequence[Step], operands: Sequence[Item]
) -> Iterator[tuple[Step, Sequence[Item]]]:
    """Pair each step with its share of the operands."""
    start = 0
    for step in steps:
        yield step, operands[start : start + step.call.late]
        start += step.call.late
