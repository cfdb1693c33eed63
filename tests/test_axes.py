"""An `Info` that moves with its array, beside what NumPy does to the array."""

import itertools

import haiku as hk
import numpy as np
import pytest

from haiku_aux._info import axes
from haiku_aux._info.record import replace
from tests.models import describe

(BUNDLE,) = describe(
    lambda x: hk.layer_stack(2)(lambda x: hk.Conv1D(5, 3, with_bias=False)(x)[:, :4])(x),
    np.ones((1, 4), np.float32),
).values()
KERNEL = BUNDLE["w"]  # 2 layers, a window of 3, 4 inputs and 5 outputs.


@pytest.mark.parametrize("order", list(itertools.permutations([1, 2, 3])))
def test_a_transposed_array_gives_the_same_matrices(order):
    moved = axes.transposed(KERNEL, (0, *order))
    assert moved.shape == np.empty(KERNEL.shape).transpose(0, *order).shape
    assert moved.shape[moved.axes.index("in")] == 4
    assert axes.matrix_view(moved, "A test").shape == (2, 12, 5)


def test_stack_axes_come_and_go():
    layer = axes.slice_along_leading_axes(KERNEL, 1)
    assert (layer.shape, layer.fan_in_axes, layer.stack_kinds) == ((3, 4, 5), (0, 1), ())
    nested = axes.with_stack_shape(KERNEL, (7, 2))
    assert (nested.shape, nested.fan_out_axes) == ((7, 2, 3, 4, 5), (4,))
    assert nested.stack_kinds == ("unknown", "sequential")


def test_what_would_lose_the_meaning_of_an_axis_is_refused():
    with pytest.raises(ValueError, match="not a stack along 2 axes"):
        axes.slice_along_leading_axes(KERNEL, 2)
    with pytest.raises(ValueError, match="Cannot transpose"):
        axes.transposed(KERNEL, (1, 0, 2, 3))
    with pytest.raises(TypeError, match=r"no field 'rol'\. Did you mean 'role'"):
        replace(KERNEL, rol="bias")
