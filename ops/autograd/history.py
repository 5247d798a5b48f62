"""What gradients need to know of memory: which node made its contents, and who has saved them.

Gradients belong to *bases*, as writes do: a chunk, or under capture a cell. So a view needs no
node. Its reader notes the path from the base, and its gradient is added in along that path.

Invariants:
- A node is younger than all that it uses, so going by age visits every user before its source.
- A write calls `History.overwrite` before it is pushed.
- A node may save its own result, so a history holds the node that made its base only weakly. The
  base's values keep it alive, as their `maker`.
- Threads may record on shared arrays with no lock: a history changes only by single assignments,
  and the worst that a race does is to give a leaf two sources.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ndflow.engine._regions import overlap
from ndflow.engine._site import Site, describe, user_site
from ndflow.ops import capture, dispatch
from ndflow.ops.autograd.shapes import BLANK, DESCRIBE, MOST_AXES
from ndflow.ops.shapes import is_fixed
from ndflow.ops.values import Step, Type, Value
from ndflow.ops.view import View
from ndflow.storage.layout import Layout

if TYPE_CHECKING:
    from ndflow.ops.autograd.backward import Pass
    from ndflow.ops.autograd.totals import Total

# Gives a saved value back. In the backward pass of a loop, that is its value at this step.
Restore: TypeAlias = Callable[["Saved"], Value]

ages = itertools.count()
# A graph's calls are being made again on a tape, and so count as captured code.
replaying = ContextVar("ndflow.replaying", default=False)


def is_inexact(value: Value | Type) -> bool:
    return value.dtype is not None and value.dtype.kind in "fc"


class Saved:
    """A value that a gradient will read, as it is now."""

    __slots__ = ("__weakref__", "_saver", "_tape", "_writer", "value")

    def __init__(self, value: Value, saver: tuple[str, Site]) -> None:
        self.value: Value | None = value
        self._saver = saver
        self._tape = capture.taping.get()
        history_of(value).guard(self)

    def protect(self, target: Value, writer: tuple[str, Site]) -> None:
        """Prepare for a write to the same base.

        Captured code keeps a copy. Eager code loses the value if the write overlaps it, and else
        copies it too, so that later writes need not look at it again.
        """
        value = self.value
        if value is None:
            return
        is_eager = isinstance(value, View) and not (dispatch.is_capturing() or replaying.get())
        if is_eager and capture.may_overlap(*dispatch.as_views([value, target])):
            self.value, self._writer = None, writer
        else:
            with capture.taped(self._tape):  # A second derivative goes through the copy.
                self.value = dispatch.copy(value).with_kind(value.kind)

    def get(self) -> Value:
        if self.value is None:
            raise RuntimeError(
                f"a gradient needs a value that was overwritten by {describe(*self._writer)}\n"
                f"It was saved by {describe(*self._saver)}\n"
                "Compute a new array instead of writing in place, or write after the backward pass."
            )
        return self.value


class Outline(NamedTuple):
    """An array's type, with the description of its shape if that depends on data."""

    type: Type
    description: Saved | None = None

    @staticmethod
    def of(value: Value) -> Outline:
        if is_fixed(value.shape):
            return Outline(value.type)
        history = history_of(value) if value.is_whole() else None
        if history and history.outline:
            return history.outline
        length = MOST_AXES if value.shape is None else len(value.shape)
        (description,) = dispatch.apply(DESCRIBE, [value.detached()], {"length": length})
        outline = Outline(value.type, Saved(description, ("describe", user_site())))
        if history:
            history.outline = outline
        return outline

    def blank(self, restore: Restore) -> Value:
        """Return new zeros of a shape that depends on data."""
        assert self.description is not None
        attributes = {"shape": self.type.shape, "dtype": self.type.dtype}
        return dispatch.apply(BLANK, [restore(self.description)], attributes)[0]


class Use(NamedTuple):
    """A read of one result of a node, through a view."""

    node: Node
    result: int
    base: Outline
    path: tuple[Step, ...] = ()
    operands: tuple[Saved, ...] = ()  # the path's late integers

    def saved(self) -> Iterator[Saved]:
        yield from self.operands
        if self.base.description:
            yield self.base.description


class Node:
    """One recorded call.

    `uses` has an entry for each input that a gradient can flow to. `reads` has the node and the
    window of every followed input, since a leaf that is only read gets zeros.
    """

    is_constant: bool
    is_spent = False

    def __init__(
        self, name: str, site: Site, inputs: Sequence[Value] = (), *, flows: bool = True
    ) -> None:
        self.label = name, site
        self.uses: list[Use | None] = []
        self.reads: list[tuple[Node, Layout | None]] = []
        for value in inputs:
            node = origin_of(value)
            self.uses.append(use_of(value) if node and flows else None)
            if node:
                self.reads.append((node, value.layout))
        self.tape = capture.taping.get()
        self.is_constant = not any(self.uses)
        self.age = next(ages)

    def saved(self) -> Iterator[Saved]:
        """Yield all that `pull` may restore."""
        for use in filter(None, self.uses):
            yield from use.saved()

    def pull(self, backward: Pass, totals: Mapping[int, Total]) -> None:
        """Add to the gradients of the inputs, given those of the results that have one."""
        raise NotImplementedError

    def release(self) -> None:
        """Let go of all that it has saved, and of the nodes behind it."""
        for name in vars(self).keys() - {
            "age",
            "is_constant",
            "label",
            "tape",
        }:  # A subclass's too.
            delattr(self, name)
        self.uses, self.reads, self.is_spent = [], [], True

    def refusal(self) -> RuntimeError:
        return RuntimeError(
            f"an earlier backward pass has used up the recording of {describe(*self.label)}\n"
            "Give that pass retain_graph=True, or use detach() where a new recording begins. To "
            "reuse a buffer, first overwrite the whole of it."
        )


class Unrecorded(Node):
    """A write, off the tape, after which a recorded array may still depend on what it was."""

    is_spent = True

    def __init__(self, name: str, site: Site) -> None:
        super().__init__(name, site)
        self.is_constant = False

    def refusal(self) -> RuntimeError:
        return RuntimeError(
            f"a recorded array was changed, while not recording, by {describe(*self.label)}\n"
            "Record that write too, or use detach() to treat the array as a constant."
        )


class Leaf:
    """A request for the gradient of a view of some base, to be stored in `gradient`."""

    def __init__(self, array: View, gradient: Value, *, adds: bool) -> None:
        self._window, self._box, self._extents = array.layout, array.box, array.chunk.shape
        self.path, self.operands = capture.path_of(array), array.operands
        self.gradient = gradient
        self.adds = adds
        self.is_wanted = True

    def may_overlap(self, windows: Collection[Layout | None]) -> bool:
        """Tell whether the view may share an element with any of these windows on its base."""
        if self._box is None or None in windows or self._window in windows:
            return True
        boxes = (window.bounds(self._extents) for window in windows if window)
        return any(box is None or overlap(box, self._box) for box in boxes)


class Source(Node):
    """Where a gradient is collected. If the array was recorded itself, the gradient goes on."""

    def __init__(self, base: Sequence[Value], leaves: Sequence[weakref.ref[Leaf]] | None) -> None:
        super().__init__("attach_grad", ("", 0), base)
        if any(use and use.node.is_spent for use in self.uses):
            self.release()
        self.is_constant = False
        self.requests = leaves  # None if it is the goal of `grad`, or the input of a subgraph
        if leaves is not None:
            self.tape = None  # It outlives the recording that first reads it.

    @property
    def leaves(self) -> list[Leaf]:
        return list(_wanted(self.requests or ()))

    def is_idle(self) -> bool:
        return not (self.requests is None or any(self.uses) or any(_wanted(self.requests)))

    def pull(self, backward: Pass, totals: Mapping[int, Total]) -> None:
        (use,) = self.uses
        assert use is not None
        backward.add(use, totals[0].share())

    def release(self) -> None:
        self.uses, self.reads = [], []


class History:
    __slots__ = ("_made", "_requests", "_saved", "outline")

    def __init__(self) -> None:
        self._made: tuple[Node | weakref.ref[Node], int] | None = None
        self._requests: list[weakref.ref[Leaf]] = []
        self._saved: dict[weakref.ref[Saved], None] = {}
        self.outline: Outline | None = None

    def origin(self) -> tuple[Node, int] | None:
        """Return the node, and which of its results, that the contents are.

        An attached array that has none gets a new source.
        """
        link, index = self._made or (None, 0)
        node = link() if isinstance(link, weakref.ref) else link
        if node and node.tape and node.tape.is_closed:
            node = self._made = None
        if self._requests and (node is None or node.is_spent or node.is_constant):
            node, index = Source((), self._requests), 0
            self._made = node, index
        if node is None or (type(node) is Source and node.is_idle()):
            return None
        return node, index

    def set_origin(self, node: Node, index: int = 0) -> None:
        self._made = node, index

    def attach(self, base: Value, leaf: Leaf) -> None:
        request = weakref.ref(leaf)
        node = origin_of(base)
        if type(node) is Source and node.requests is not None:
            node.requests = [*map(weakref.ref, node.leaves), request]
        else:
            self.set_origin(Source([base], [request]))
        self._requests = [*map(weakref.ref, _wanted(self._requests)), request]

    def is_attached(self, window: Layout | None) -> bool:
        return any(leaf.may_overlap([window]) for leaf in _wanted(self._requests))

    def guard(self, saved: Saved) -> None:
        self._saved[weakref.ref(saved, self._saved.pop)] = None

    def overwrite(self, target: Value, name: str, site: Site, is_whole: bool) -> None:
        """Protect saved values from a write to `target`, after which no node accounts for it."""
        requests, self._saved = self._saved, {}
        for saved in [reference() for reference in list(requests)]:
            if saved:
                saved.protect(target, (name, site))
        requests.clear()
        replaces = is_whole and target.is_whole() and not target.is_detached
        origin = None if self._requests or replaces else self.origin()
        self._made = (Unrecorded(name, site), 0) if origin and not origin[0].is_constant else None


def _wanted(requests: Sequence[weakref.ref[Leaf]]) -> Iterator[Leaf]:
    return (leaf for request in requests if (leaf := request()) and leaf.is_wanted)


def history_of(value: Value) -> History:
    base = capture.base_of(value)
    history: History = base.history or base.__dict__.setdefault("history", History())
    return history


def origin_of(value: Value) -> Node | None:
    history = None if value.is_detached else capture.base_of(value).history
    origin = history and history.origin()
    return origin[0] if origin else None


def use_of(value: Value) -> Use | None:
    """Return a read of `value`, or None if no gradient can flow to it."""
    base = capture.base_of(value)
    origin = base.history.origin() if base.history and not value.is_detached else None
    if origin is None or origin[0].is_constant or not is_inexact(value):
        return None
    node, result = origin
    operands = tuple(Saved(operand, node.label) for operand in value.operands)
    return Use(node, result, Outline.of(capture.whole(base)), capture.path_of(value), operands)


def set_maker(results: Sequence[Value], node: Node) -> None:
    """Note that new arrays are the results of `node`."""
    link = weakref.ref(node)
    for index, result in enumerate(results):
        history_of(result)._made = link, index
        result.maker = node


def watch(value: Value) -> Use:
    """Start to follow the whole of a base, and return the use at which its gradient arrives."""
    history_of(value).set_origin(Source([value], None))
    use = use_of(value)
    assert use is not None
    return use
