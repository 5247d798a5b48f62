"""Discrete Fourier transforms along one axis. Those along several are made of these."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ndflow.ops.families.samples import sample
from ndflow.ops.gradients import THROUGH_COMPLEX
from ndflow.ops.inference import dtype_rule, shape_rule
from ndflow.ops.registry import Late, Op, Sample, known_extent
from ndflow.ops.shapes import Extents, FixedShape, check_axis, replace_axis
from ndflow.storage.pool import DType

NORMS = "backward", "ortho", "forward"


def _work(inputs: Sequence[FixedShape], outputs: Sequence[FixedShape]) -> float:
    size = max(map(math.prod, (*inputs, *outputs)))
    return size * math.log2(size + 2)


def _transform(
    name: str,
    points: Callable[[int], int] = lambda extent: extent,
    length: Callable[[int], int] = lambda points: points,
) -> Op:
    """`points` gives the default `n` from the input's extent, and `length` the result's from it."""
    function = getattr(np.fft, name)

    def shape(source: Extents, *, n: int | Late | None, axis: int, norm: str) -> Extents:
        extent = source[axis := check_axis(axis, len(source))]
        count = known_extent(n) if n is not None else None if extent is None else points(extent)
        if count is not None and count < 1:
            raise ValueError(f"the transform needs at least one point, got {count}")
        return replace_axis(source, axis, None if count is None else length(count))

    @functools.cache
    def probe(source: DType) -> DType:
        if name == "rfft" and source.kind == "c":
            raise TypeError(f"the input must be real, got {source}; use fft")
        return np.asarray(function(np.ones(2, source))).dtype

    def samples() -> list[Sample]:
        unit = 1 if name == "rfft" else 1 + 2j
        cases = zip([(2, 4), (3, 2), (0, 2)], [None, 5, None], [-1, 0, 1], NORMS, strict=True)
        return [
            sample(sample(shape).inputs[0] * unit, n=n, axis=axis, norm=norm)
            for shape, n, axis, norm in cases
        ]

    return Op(
        name,
        function,
        shape_rule(shape),
        dtype_rule(lambda source, **attributes: probe(source)),
        gradient=THROUGH_COMPLEX,
        takes_late=True,
        work=_work,
        samples=samples,
    )


FFT = _transform("fft")
IFFT = _transform("ifft")
RFFT = _transform("rfft", length=lambda points: points // 2 + 1)
IRFFT = _transform("irfft", points=lambda extent: 2 * (extent - 1))
