"""The part of an array that has to do with gradients: `attach_grad`, `grad` and `backward`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ndflow._convert import ArrayLike, DTypeLike, Handle, upload
from ndflow._names import note_attribute
from ndflow._waiting import Waiting
from ndflow.ops import capture, dispatch
from ndflow.ops.autograd import tape
from ndflow.ops.autograd.backward import Pass, behind
from ndflow.ops.autograd.history import Leaf, Node, Source, history_of, origin_of, use_of
from ndflow.ops.autograd.totals import bind, follow, stored_as, wrap
from ndflow.ops.families.like import broadcast_like
from ndflow.ops.gradients import nd
from ndflow.ops.inference import DENSE, SPARSE
from ndflow.ops.shapes import broadcasts_to, is_fixed
from ndflow.ops.values import Kind, Value
from ndflow.ops.view import View
from ndflow.storage.layout import Layout
from ndflow.storage.pool import Buffer

USE_GRAD = "differentiate there with nd.grad or nd.value_and_grad"
_REQUESTS = "write", "add", "null"


class Differentiable(Waiting):
    __slots__ = ("_grad",)

    # What `grad` gives. Its value's maker is the `Leaf`, which so lives as long as either array.
    _grad: Any

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """Give this array a `grad`, of zeros, which `backward` will write to or add to.

        With "null" it has none. Its storage type is this array's, unless `stype` is given.
        """
        capture.refuse("attach_grad", USE_GRAD)
        (value,) = dispatch.as_views([self._value])
        if grad_req not in _REQUESTS:
            raise ValueError(f"attach_grad: grad_req must be one of {_REQUESTS}, got {grad_req!r}")
        check_real("attach_grad: the array", value)
        earlier, handle = self.grad, None
        if grad_req != "null":
            with capture.taped(None):
                gradient = zeros_like(value, stype or value.stype)
            self._value = value = _attachable(value)
            leaf = Leaf(value, gradient, adds=grad_req == "add")
            history_of(value).attach(capture.whole(value.chunk), leaf)
            handle = self._wrap(gradient.clone())
            handle._value.maker = leaf
        self._grad = handle
        if earlier is not None:  # Only now, so that what has been recorded leads to the new one.
            _leaf_of(earlier).is_wanted = False

    @property
    def grad(self) -> Self | None:
        """The gradient, once `attach_grad` has been called. It is the same array until the next."""
        if isinstance(self._value, View):
            note_attribute(self, "_grad")
        return getattr(self, "_grad", None)

    @grad.setter
    def grad(self, value: ArrayLike) -> None:
        gradient: Any = self.grad
        if gradient is None:
            raise AttributeError("this array has no gradient to set; call attach_grad first")
        if value is None:
            raise TypeError('grad cannot be None; assign 0, or call attach_grad("null")')
        if value is not gradient:  # as it is at the end of `x.grad *= 2`
            gradient[...] = value

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> Buffer:
        host, recorder = super().__array__(dtype, copy), capture.taping.get()
        if recorder and recorder.needs_gradients([self._value]):
            message = (
                "NumPy was given an array that needs a gradient, and none flows through NumPy; "
                "use ndflow's functions, or detach() or asnumpy() if a constant is meant"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return host

    def detach(self) -> Self:
        """Return a view of the same memory, through which no gradient flows."""
        return self._wrap(self._value.detached())

    def backward(self, out_grad: ArrayLike = None, retain_graph: bool = False) -> None:
        """Compute the gradients of the attached arrays that this one was recorded from.

        It returns at once. `out_grad` weighs the elements, and is ones by default. The recording
        is used up, and its memory released, unless `retain_graph` is true.
        """
        backward([self], [out_grad], retain_graph)


def check_real(what: str, value: Value) -> None:
    if value.dtype.kind != "f":
        raise TypeError(
            f"{what} must hold real floats to have a gradient, got {value.dtype}; "
            "convert it with astype"
        )


def backward(heads: Sequence[Handle], out_grads: Sequence[ArrayLike], retain_graph: bool) -> None:
    capture.refuse("backward", USE_GRAD)
    values = dispatch.as_views([head._value for head in heads])
    origins = [node for node in map(origin_of, values) if node]
    if len(origins) < len(values):
        raise RuntimeError(
            "backward: this array was not recorded from any that has a gradient attached; call "
            "attach_grad first, and compute it inside `with nd.autograd.record():`"
        )
    with capture.taped(None):
        seeds = [_seed(*pair) for pair in zip(values, out_grads, strict=True)]
        nodes = behind(origins, touching=True)
        walk = Pass(nodes, _has_leaves)
        leaves = _leaves_read(walk, [Node("backward", ("", 0), values, flows=False), *nodes])
        for value, seed in zip(values, seeds, strict=True):
            walk.add(use_of(value), seed)
        walk.run(release=not retain_graph)
        _store(walk, leaves)


def _attachable(value: View) -> View:
    """Gradients belong to memory, so a value that must not share the original's is copied."""
    # A parameter is an array, not a scalar, so that `-=` changes it in place.
    kind = Kind.WRITABLE if value.kind is Kind.SCALAR and not origin_of(value) else value.kind
    if kind is value.kind is not Kind.READ_ONLY and not value.is_detached:
        return value
    with tape.recording(capture.taping.get() or tape.Tape()):
        return dispatch.as_views([dispatch.copy(value)])[0].with_kind(kind)


def _has_leaves(node: Node) -> bool:
    return isinstance(node, Source) and bool(node.leaves)


def _leaf_of(gradient: Handle) -> Leaf:
    leaf = gradient._value.maker
    assert isinstance(leaf, Leaf)
    return leaf


def zeros_like(value: Value, stype: str) -> Value:
    if stype in SPARSE and is_fixed(value.shape):
        zeros = nd.sparse.zeros(stype, value.shape, value.dtype, device=value.device)
    else:
        zeros = nd.zeros_like(wrap(value))
    result: Value = (zeros if stype == zeros.stype else zeros.tostype(stype))._value
    return result


def _seed(head: Value, out_grad: ArrayLike) -> Value:
    check_real("backward: the array", head)
    out_grad = 1 if out_grad is None else out_grad
    given = out_grad._value if isinstance(out_grad, Handle) else upload(out_grad, None, head.device)
    if given.dtype.kind == "c":
        raise TypeError(f"backward: out_grad must be real, got {given.dtype}")
    if None not in (given.shape, head.shape) and not broadcasts_to(
        given.shape or (), head.shape or ()
    ):
        raise ValueError(f"backward: out_grad has shape {given.shape}, but the array {head.shape}")
    dispatch.common_device("backward", [head, given])
    seed = wrap(given).astype(head.dtype)  # A copy, in case it is a gradient.
    value: Value = broadcast_like(stored_as(seed._value, DENSE), wrap(head))._value
    return value


def _leaves_read(walk: Pass, readers: Sequence[Node]) -> dict[Node, list[Leaf]]:
    """Return each goal's leaves, but for the views that lie apart from all that was read."""
    windows: dict[Node, set[Layout | None]] = {source: set() for source in walk.goals}
    for reader in readers:
        for node, window in reader.reads:
            if node in windows:
                windows[node].add(window)
    return {
        source: [leaf for leaf in source.leaves if leaf.may_overlap(found)]
        for source, found in windows.items()
        if isinstance(source, Source)
    }


def _store(walk: Pass, leaves: Mapping[Node, Sequence[Leaf]]) -> None:
    """Apply "write" and "add". An array that was written between its uses has several sources."""
    parts: dict[Leaf, list[Value]] = {}
    for source, reached in leaves.items():
        total = walk.collected(source)
        for leaf in reached:
            found = parts.setdefault(leaf, [])
            if total:
                found.append(follow(total.share(), bind(leaf.path, leaf.operands)))
    for leaf, found in parts.items():
        gradient = wrap(leaf.gradient)
        if not leaf.adds:
            is_sparse = gradient.stype in SPARSE
            zero = wrap(zeros_like(leaf.gradient, gradient.stype)) if is_sparse else 0
            gradient[...] = stored_as(found.pop(), gradient.stype) if found else zero
        for part in found:
            gradient += stored_as(part, gradient.stype)
