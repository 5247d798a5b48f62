"""Discrete Fourier transforms, as in `numpy.fft`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from ndflow._convert import ArrayLike, DTypeLike, to_integer
from ndflow._functions.arranging import roll
from ndflow._functions.creation import arange
from ndflow._functions.extents import extents
from ndflow._functions.shaping import concat
from ndflow._ndarray import NDArray, compute, to_array
from ndflow.ops.dtypes import check_dtype
from ndflow.ops.families.fourier import FFT, IFFT, IRFFT, NORMS, RFFT
from ndflow.ops.registry import Op
from ndflow.ops.shapes import Axes, as_integer, check_axes
from ndflow.storage.device import Device

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
_Several: TypeAlias = Sequence[int] | None


def _checked(norm: _Norm) -> str:
    if norm is not None and norm not in NORMS:
        raise ValueError(f"norm must be one of {NORMS}, got {norm!r}")
    return norm or "backward"


def _along(op: Op, a: ArrayLike, n: int | None, axis: int, norm: Any) -> NDArray:
    points = None if n is None else to_integer(n)
    return compute(op, [a], n=points, axis=as_integer(axis, "axis"), norm=_checked(norm))


def _opposite(norm: _Norm) -> str:
    return NORMS[::-1][NORMS.index(_checked(norm))]


def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: _Norm = None) -> NDArray:
    """Transform along an axis, which is first cut or padded with zeros to `n` points."""
    return _along(FFT, a, n, axis, norm)


def ifft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: _Norm = None) -> NDArray:
    """The inverse of `fft`."""
    return _along(IFFT, a, n, axis, norm)


def rfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: _Norm = None) -> NDArray:
    """Transform real data, and keep only the frequencies that are not negative."""
    return _along(RFFT, a, n, axis, norm)


def irfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: _Norm = None) -> NDArray:
    """The inverse of `rfft`, with `n` points in the result."""
    return _along(IRFFT, a, n, axis, norm)


def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: _Norm = None) -> NDArray:
    """Transform half of a signal with Hermitian symmetry to its real spectrum."""
    return _along(IRFFT, to_array(a).conj(), n, axis, _opposite(norm))


def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: _Norm = None) -> NDArray:
    """The inverse of `hfft`."""
    return _along(RFFT, a, n, axis, _opposite(norm)).conj()


def _steps(array: NDArray, s: _Several, axes: _Several) -> list[tuple[Any, int]]:
    """Pair each number of points with its axis. -1 stands for the axis's own extent."""
    if axes is None:
        axes = range(array.ndim) if s is None else range(-len(s), 0)
    if s is None:
        return [(None, axis) for axis in axes]
    if len(s) != len(axes):
        raise ValueError(f"s and axes must be equally long, got {s} and {axes}")
    triples = zip(s, extents(array, axes), axes, strict=True)
    return [(own if type(n) is int and n == -1 else n, axis) for n, own, axis in triples]


def _along_each(op: Op, array: NDArray, steps: list[tuple[Any, int]], norm: _Norm) -> NDArray:
    for n, axis in reversed(steps):
        array = _along(op, array, n, axis, norm)
    return array


def fftn(a: ArrayLike, s: _Several = None, axes: _Several = None, norm: _Norm = None) -> NDArray:
    """Transform along several axes, or all, with `s` points along each."""
    return _along_each(FFT, array := to_array(a), _steps(array, s, axes), norm)


def ifftn(a: ArrayLike, s: _Several = None, axes: _Several = None, norm: _Norm = None) -> NDArray:
    """The inverse of `fftn`."""
    return _along_each(IFFT, array := to_array(a), _steps(array, s, axes), norm)


def rfftn(a: ArrayLike, s: _Several = None, axes: _Several = None, norm: _Norm = None) -> NDArray:
    """Like `fftn` for real data, with `rfft` along the last of the axes."""
    *others, last = _steps(array := to_array(a), s, axes)
    return _along_each(FFT, rfft(array, *last, norm), others, norm)


def irfftn(a: ArrayLike, s: _Several = None, axes: _Several = None, norm: _Norm = None) -> NDArray:
    """The inverse of `rfftn`."""
    *others, last = _steps(array := to_array(a), s, axes)
    return irfft(_along_each(IFFT, array, others[::-1], norm), *last, norm)


def fft2(
    a: ArrayLike, s: _Several = None, axes: _Several = (-2, -1), norm: _Norm = None
) -> NDArray:
    """`fftn` along the last two axes."""
    return fftn(a, s, axes, norm)


def ifft2(
    a: ArrayLike, s: _Several = None, axes: _Several = (-2, -1), norm: _Norm = None
) -> NDArray:
    """The inverse of `fft2`."""
    return ifftn(a, s, axes, norm)


def rfft2(
    a: ArrayLike, s: _Several = None, axes: _Several = (-2, -1), norm: _Norm = None
) -> NDArray:
    """`rfftn` along the last two axes."""
    return rfftn(a, s, axes, norm)


def irfft2(
    a: ArrayLike, s: _Several = None, axes: _Several = (-2, -1), norm: _Norm = None
) -> NDArray:
    """The inverse of `rfft2`."""
    return irfftn(a, s, axes, norm)


def _frequencies(cycles: NDArray, n: int, d: float, dtype: DTypeLike) -> NDArray:
    return (cycles * (1.0 / (n * d))).astype(check_dtype(dtype), copy=False)


def fftfreq(
    n: int, d: float = 1.0, device: Device | None = None, *, dtype: DTypeLike = None
) -> NDArray:
    """Return the frequencies of `fft`'s results, for `n` samples that are `d` apart."""
    halves = [arange((n + 1) // 2, device=device), arange(-(n // 2), 0, device=device)]
    return _frequencies(concat(halves), n, d, dtype)


def rfftfreq(
    n: int, d: float = 1.0, device: Device | None = None, *, dtype: DTypeLike = None
) -> NDArray:
    """Return the frequencies of `rfft`'s results."""
    return _frequencies(arange(n // 2 + 1, device=device), n, d, dtype)


def _shift(x: ArrayLike, axes: Axes | Sequence[int], direction: int) -> NDArray:
    array = to_array(x)
    axes = check_axes(axes, array.ndim)
    return roll(array, [direction * (n // 2) for n in extents(array, axes)], axes)


def fftshift(x: ArrayLike, axes: Axes | Sequence[int] = None) -> NDArray:
    """Move the zero frequency to the middle."""
    return _shift(x, axes, 1)


def ifftshift(x: ArrayLike, axes: Axes | Sequence[int] = None) -> NDArray:
    """The inverse of `fftshift`."""
    return _shift(x, axes, -1)
