import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ndflow.storage.layout import Layout


@st.composite
def views(draw):
    """Draw a base array, a NumPy view of it, and the layout made by the same steps."""
    shape = draw(arrays.array_shapes(max_dims=3, max_side=6))
    base = view = np.arange(math.prod(shape)).reshape(shape)
    layout = Layout.contiguous(shape)
    for step in draw(st.lists(st.sampled_from(["slice", "transpose", "reshape"]), max_size=4)):
        if step == "slice":
            key = [draw(st.slices(extent)) for extent in view.shape]
            view, layout = view[tuple(key)], layout.select(key)
        elif step == "transpose":
            axes = draw(st.permutations(range(view.ndim)))
            view, layout = view.transpose(axes), layout.transpose(axes)
        elif view.size:
            rows = draw(st.sampled_from([n for n in range(1, view.size + 1) if view.size % n == 0]))
            reshaped = view.reshape(rows, -1)
            candidate = layout.reshape(reshaped.shape)
            assert (candidate is not None) == np.shares_memory(reshaped, base)
            if candidate is not None:
                view, layout = reshaped, candidate
    return base, view, layout


@given(views())
def test_a_layout_shows_what_numpy_shows(drawn):
    base, view, layout = drawn
    np.testing.assert_array_equal(layout.window(base), view, strict=True)
    assert layout.is_contiguous() == view.flags.c_contiguous


@given(views())
def test_bounds_hold_every_element(drawn):
    base, view, layout = drawn
    box = base[tuple(slice(*ends) for ends in layout.bounds(base.shape))]
    assert set(view.flat) <= set(box.flat)


def test_the_bounds_of_a_tile_are_tight():
    tile = Layout.contiguous((8, 8)).select([slice(2, 4), slice(7, 3, -1)]).transpose([1, 0])
    assert tile.bounds((8, 8)) == ((2, 4), (4, 8))
