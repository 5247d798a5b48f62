"""Taking matrix products out of a `foreach`, to compute those of many steps as one.

Three kinds leave the loop:
- a slice of the data times fixed weights, which becomes more data;
- a value times fixed weights that is only a step output, whose factor is stacked instead;
- a product that is only added to an outside array, as is the gradient of weights. Both its factors
  are stacked, and one product then sums over the steps too. A sum of a factor's rows, as is the
  gradient of a bias, goes with it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np

from ndflow.ops.compiler.effects import Effects
from ndflow.ops.compiler.invariants import steady_nodes
from ndflow.ops.compiler.simplification import simplified, without_dead_code
from ndflow.ops.families.elementwise import COPY, UFUNCS
from ndflow.ops.families.indexing import ASSIGN
from ndflow.ops.families.products import MATMUL
from ndflow.ops.families.reductions import SUM
from ndflow.ops.families.views import RESHAPE, STRIDED, TRANSPOSE
from ndflow.ops.graph import UPDATE, Graph, GraphBuilder, Node
from ndflow.ops.inference import DENSE
from ndflow.ops.registry import Call, Op
from ndflow.ops.shapes import size_of
from ndflow.ops.values import Type

# A long loop takes a block of steps at a time. That bounds the memory that it adds, and how long
# one product keeps other work, or a cancellation, waiting.
_BLOCK_BYTES, _BLOCK_MULTIPLICATIONS = 32 << 20, 1 << 30
_LEAST_EXTENT = 8  # A narrower matrix gains less than its stacks cost.
_LEAST_STEPS = 4


class _Weighted(NamedTuple):
    """A product, of which one factor is fixed."""

    node: Node
    varying: int
    weights: int


class _Summand(NamedTuple):
    """The nodes of `total += term`."""

    term: Node
    addition: Node
    update: Node


def batching_of(
    call: Call, length: int, memories: Sequence[object], stypes: Iterable[str] = ()
) -> Batching | None:
    """Return how to batch a `foreach`, given what its data and its closures are views of."""
    if any(stype != DENSE for stype in stypes):
        return None
    attributes, body = call.attributes, simplified(call.attributes["body"])
    written = (memories[attributes["data_count"] + i] for i in attributes["interface"].written)
    is_shared = any(memories.count(memory) > 1 for memory in written)
    # A block's steps would count from zero, and so repeat their draws.
    if length < _LEAST_STEPS or is_shared or body.keys or attributes["joined"]:
        return None
    if Batching not in body.notes:
        is_candidate = body.is_static and any(x.call.op in (MATMUL, UPDATE) for x in body.nodes)
        body.notes[Batching] = Batching(call, body) if is_candidate else None
    batching: Batching | None = body.notes[Batching]
    return batching if batching and batching.block >= _LEAST_STEPS else None


class Batching:
    """Both its graphs start from the body's slots, so a node can move between them as it is."""

    def __init__(self, call: Call, body: Graph) -> None:
        interface, count = call.attributes["interface"], call.attributes["data_count"]
        self._call, self._body, self._effects = call, body, Effects(body)
        self._slices, self._states = body.inputs[:count], body.inputs[count : interface.operands]
        self._closures = body.inputs[interface.operands :]
        self._stacked = body.outputs[: len(interface.results) - len(self._states)]
        written = (self._closures[position] for position in interface.written)
        self._finals = dict(zip(written, body.outputs[len(interface.results) :], strict=True))
        self._readers = {slot: node for node in body.nodes for slot in node.inputs}
        self._reads = Counter(slot for node in body.nodes for slot in node.inputs)

        fixed = [slot for slot in self._closures if slot not in self._finals]
        self._steady = steady_nodes(body, fixed)
        self._before: list[_Weighted] = []
        self._after: list[_Weighted] = []
        self._find_weighted({*fixed, *(slot for node in self._steady for slot in node.outputs)})
        self._sums = self._find_sums(self._is_thin)
        stacked = {x.term.inputs[1] for summands in self._sums.values() for x in summands}
        self._sums |= self._find_sums(partial(self._sums_rows, stacked))
        self._build_step()
        self.products = [product.node for product in (*self._before, *self._after)]
        self.products += (x.term for summands in self._sums.values() for x in summands)
        self.block = self._steps_in_a_block() if self.products else 0
        self._graphs: dict[int, Graph] = {}

    def _steps_in_a_block(self) -> int:
        # Strided data is copied, so it counts too.
        weighted = (*self._before, *self._after)
        moved = {slot for x in weighted for slot in (x.varying, *x.node.outputs)}
        moved.update(*self._factors.values())
        step_bytes = sum(_bytes_of(self._step.types[slot]) for slot in moved)
        sizes = ((self._shape(x.outputs[0]), self._shape(x.inputs[0])) for x in self.products)
        work = max(math.prod(result) * left[-1] for result, left in sizes)
        return int(min(_BLOCK_BYTES // step_bytes, _BLOCK_MULTIPLICATIONS // work))

    # Finding the products.

    def _find_weighted(self, steady: set[int]) -> None:
        known, outputs = set(self._slices), self._body.outputs
        for node in self._body.nodes:
            if node.call.op is not MATMUL or not (product := self._weighted(node, steady)):
                continue
            (result,) = node.outputs
            if product.varying in known and not self._effects.must_be_own(result):
                self._before.append(product)
                known.add(result)
            elif result in self._stacked and self._reads[result] + outputs.count(result) == 1:
                self._after.append(product)

    def _weighted(self, node: Node, steady: set[int]) -> _Weighted | None:
        left, right = node.inputs
        if not all(size_of(self._shape(slot)) for slot in node.inputs):
            return None
        if right in steady and left not in steady and self._is_wide(right):
            return _Weighted(node, left, right)
        is_on_vector = self._is_wide(left) and len(self._shape(right)) == 1
        if left in steady and right not in steady and is_on_vector:
            return _Weighted(node, right, left)
        return None

    def _is_wide(self, slot: int) -> bool:
        return len(self._shape(slot)) == 2 and min(self._shape(slot)) >= _LEAST_EXTENT

    def _find_sums(self, fits: Callable[[Node, int], bool]) -> dict[int, list[_Summand]]:
        return {slot: found for slot in self._finals if (found := self._summands(slot, fits))}

    def _summands(self, total: int, fits: Callable[[Node, int], bool]) -> list[_Summand]:
        """Return the terms that a step adds to a closure, if it uses that for nothing else."""
        found, final, outputs = [], self._finals[total], self._body.outputs
        while total != final:
            update = self._readers.get(total)
            if self._reads[total] != 2 or not update or not _replaces_all(update):
                return []
            addition = self._private_maker(update.inputs[1])
            if not addition or addition.call.op is not UFUNCS[np.add]:
                return []
            term = self._private_maker(addition.inputs[1])
            if addition.inputs[0] != total or not term or not fits(term, total):
                return []
            found.append(_Summand(term, addition, update))
            (total,) = update.outputs
        return [] if self._reads[final] or outputs.count(final) > 1 else found

    def _private_maker(self, slot: int) -> Node | None:
        is_private = self._reads[slot] == 1 and slot not in self._body.outputs
        return self._body.makers.get(slot) if is_private else None

    def _is_thin(self, product: Node, total: int) -> bool:
        """Tell whether a node is a matrix product, or an outer one, larger than its factors."""
        types, shape = self._body.types, self._shape(total)
        if product.call.op not in (MATMUL, UFUNCS[np.multiply]) or not self._is_wide(total):
            return False
        if any(types[slot][1:] != types[total][1:] for slot in (*product.inputs, *product.outputs)):
            return False
        (rows, columns), (left, right) = shape, map(self._shape, product.inputs)
        if product.call.op is MATMUL:
            fits = len(left) == len(right) == 2 and (left[0], right[1]) == shape
            return fits and 0 < left[1] < min(rows, columns)
        return left == (rows, 1) and right in ((columns,), (1, columns))

    def _sums_rows(self, stacked: set[int], term: Node, total: int) -> bool:
        if term.call.op is not SUM or term.inputs[0] not in stacked:
            return False
        source, result, whole = (self._body.types[x] for x in (*term.inputs, *term.outputs, total))
        by_rows = term.call.attributes["axis"] in (0, (0,)) and len(source.shape or ()) == 2
        return by_rows and result == whole and source.dtype == whole.dtype

    def _shape(self, slot: int) -> Any:
        return self._body.types[slot].shape

    # The loop that remains.

    def _build_step(self) -> None:
        builder = GraphBuilder(self._body.types)
        summands = {x.term.outputs: x for found in self._sums.values() for x in found}
        after = {product.node.outputs: product for product in self._after}
        gone = {product.node.outputs for product in self._before}
        gone |= {node.outputs for summand in summands.values() for node in summand}
        # For each product's result, the slots whose stacks it is computed from.
        self._factors: dict[int, tuple[int, ...]] = {}
        for node in self._body.nodes:
            if node.outputs in after:
                factors: tuple[int, ...] = (after[node.outputs].varying,)
            elif node.outputs in summands and node.call.op is SUM:
                factors = node.inputs
            elif node.outputs in summands:
                left, right = node.inputs
                factors = self._transposed(builder, node, left), right
            else:
                if node.outputs not in gone:
                    builder.keep(node)
                continue
            self._factors[node.outputs[0]] = tuple(self._lasting(builder, node, x) for x in factors)

        data = (*self._slices, *(product.node.outputs[0] for product in self._before))
        needed = [slot for slot in self._stacked if (slot,) not in after]
        needed += (
            slot for factors in self._factors.values() for slot in factors if slot not in data
        )
        self._emitted = tuple(dict.fromkeys(needed))
        self._written = [slot for slot in self._finals if slot not in self._sums]
        states = self._body.outputs[len(self._stacked) :][: len(self._states)]
        outputs = (*self._emitted, *states, *(self._finals[slot] for slot in self._written))
        step = without_dead_code(builder.build((*data, *self._states, *self._closures), outputs))
        used = {*outputs, *self._written, *(slot for node in step.nodes for slot in node.inputs)}
        self._data = [slot for slot in data if slot in used] or [data[0]]
        self._used = [slot for slot in self._closures if slot in used]
        self._step = attrs.evolve(step, inputs=(*self._data, *self._states, *self._used))

    def _transposed(self, builder: GraphBuilder, product: Node, left: int) -> int:
        if self._shape(left)[1] == 1:  # A column is stacked just as a row is.
            return left
        if (maker := self._body.makers.get(left)) and maker.call.op is STRIDED:
            window, (source,) = maker.call.attributes["window"].transpose((1, 0)), maker.inputs
            if window.is_contiguous() and window.shape == self._shape(source):
                return source
        return _add(builder, product, TRANSPOSE, left, axes=(1, 0))

    def _lasting(self, builder: GraphBuilder, product: Node, slot: int) -> int:
        """Return a slot that still has this one's present contents at the end of the step."""
        is_body_slot = slot < len(self._body.types)
        source = slot if is_body_slot else product.inputs[0]
        is_overwritten = self._effects.is_overwritten(source)
        return _add(builder, product, COPY, slot) if is_overwritten else slot

    # The graph around it.

    def graph(self, steps: int) -> Graph:
        """Return a graph that takes so many steps, with the inputs and outputs of the `foreach`."""
        graph = self._graphs.get(steps) or self._build_block(steps)
        full = self._graphs.get(self.block)
        self._graphs = {self.block: full, steps: graph} if full else {steps: graph}
        return graph

    def _build_block(self, steps: int) -> Graph:
        builder = GraphBuilder(self._step.types)
        stacks = {slot: builder.add_slot(self._stack_type(slot, steps)) for slot in self._slices}
        inputs = (*stacks.values(), *self._states, *self._closures)
        for node in self._steady:
            builder.keep(node)
        for node, varying, weights in self._before:
            stacks[node.outputs[0]] = _weigh(builder, node, stacks[varying], weights)
        finals, states = self._add_loop(builder, stacks, steps)
        for node, _, weights in self._after:
            (factor,) = self._factors[node.outputs[0]]
            stacks[node.outputs[0]] = _weigh(builder, node, stacks[factor], weights)
        for total, summands in self._sums.items():
            for term, addition, update in summands:
                factors = [stacks[slot] for slot in self._factors[term.outputs[0]]]
                for node in (
                    _over_steps(builder, term, factors, self._shape(total)),
                    addition,
                    update,
                ):
                    builder.keep(node)
        outputs: list[int] = []
        for slot in map(stacks.__getitem__, self._stacked):
            outputs.append(_add(builder, self.products[0], COPY, slot) if slot in outputs else slot)
        return without_dead_code(builder.build(inputs, (*outputs, *states, *finals.values())))

    def _add_loop(
        self, builder: GraphBuilder, stacks: dict[int, int], steps: int
    ) -> tuple[dict[int, int], tuple[int, ...]]:
        """Add to `stacks`, and return the written closures' last versions and the last states."""
        attributes, count = self._call.attributes, len(self._stacked)
        interface, split = attributes["interface"], len(self._emitted)
        results = (*(self._stack_type(x, steps) for x in self._emitted), *interface.results[count:])
        changes = {
            "body": self._step,
            "data_count": len(self._data),
            "names": (*["a step output"] * split, *attributes["names"][count:]),
            "interface": attrs.evolve(
                interface,
                operands=len(self._data) + len(self._states),
                results=results,
                written=tuple(map(self._used.index, self._written)),
            ),
        }
        outputs = builder.add_node(
            self._call._replace(attributes=attributes | changes),
            (*(stacks[slot] for slot in self._data), *self._states, *self._used),
            (*results, *(builder.types[slot] for slot in self._written)),
        )
        stacks.update(zip(self._emitted, outputs, strict=False))
        finals = self._finals | dict(zip(self._written, outputs[len(results) :], strict=True))
        return finals, outputs[split : len(results)]

    def _stack_type(self, slot: int, steps: int) -> Type:
        type = self._step.types[slot]
        return type._replace(shape=(steps, *(type.shape or ())))


def _replaces_all(node: Node) -> bool:
    attributes = node.call.attributes
    return node.call.op is UPDATE and not attributes["steps"] and attributes["write"].op is ASSIGN


def _bytes_of(type: Type) -> int:
    return (size_of(type.shape) or 0) * type.dtype.itemsize


def _weigh(builder: GraphBuilder, product: Node, stack: int, weights: int) -> int:
    """Add the product of every step's factor with the weights."""
    shape: Any = builder.types[stack].shape
    if weights == product.inputs[0]:
        weights = _add(builder, product, TRANSPOSE, weights, axes=(1, 0))
    rows = _add(builder, product, RESHAPE, stack, shape=(-1, shape[-1]))
    result = _add(builder, product, MATMUL, rows, weights)
    return _add(builder, product, RESHAPE, result, shape=(*shape[:-1], -1))


def _over_steps(builder: GraphBuilder, term: Node, stacks: list[int], shape: Any) -> Node:
    """Return the node that gives the sum of a term over all the steps."""
    pairs = zip(stacks, shape[-len(stacks) :], strict=True)
    rows = [_add(builder, term, RESHAPE, stack, shape=(-1, extent)) for stack, extent in pairs]
    if term.call.op is SUM:
        return term._replace(inputs=tuple(rows))
    left = _add(builder, term, TRANSPOSE, rows[0], axes=(1, 0))
    return Node(Call(MATMUL, {}, term.call.site), (left, rows[1]), term.outputs)


def _add(builder: GraphBuilder, product: Node, op: Op, *inputs: int, **attributes: Any) -> int:
    """Add a call, at the user's line of the product that it serves."""
    call, types = Call(op, attributes, product.call.site), [builder.types[x] for x in inputs]
    (shape,), (dtype,) = (
        call.shapes([x.shape for x in types]),
        call.dtypes([x.dtype for x in types]),
    )
    return builder.add_node(call, inputs, [Type(shape, dtype, types[0].device)])[0]
