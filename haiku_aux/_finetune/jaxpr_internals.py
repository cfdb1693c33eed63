"""Runs a model on adapted weights, and merges one only where an operation needs it whole.

All that this needs to know of JAX's primitives is here. `tests/test_lora.py` pins it.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from haiku_aux._capture.jax_internals import open_jaxpr, run_equation, scan_argument_counts
from haiku_aux._finetune.adapted import Adapted, Operand, merged, reshaped_factor
from haiku_aux._tree.paths import Key
from haiku_aux._tree.static import separate_arrays

Value = Any  # An array, or an `Adapted`.
# A rule gives the results of an equation. If there is a None among them, the inputs are merged.
Rule = Callable[[core.JaxprEqn, list[Value]], Sequence[Value | None]]

_NOT_HANDLED = [None]


def call_with_adapted(
    function: Callable[[dict[Key, jax.Array]], Any], weights: Mapping[Key, Adapted]
) -> Any:
    """What `function` gives for the merged weights."""
    skeletons = []  # The model may return other things than arrays.

    def traced(bases: list[jax.Array]) -> tuple[chex.Array, ...]:
        arrays, skeleton = separate_arrays(function(dict(zip(weights, bases))), "the output")
        skeletons.append(skeleton)
        return arrays

    jaxpr = jax.make_jaxpr(traced)([weight.base for weight in weights.values()])
    return skeletons[0].with_arrays(_run_and_merge(jaxpr, *weights.values()))


def _run_and_merge(jaxpr: Any, *arguments: Value) -> list[jax.Array]:
    return [jnp.asarray(merged(result)) for result in _run(jaxpr, arguments)]


def _run(closed: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = open_jaxpr(closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(var: Any) -> Value:
        return var.val if isinstance(var, core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        source = eqn.source_info  # Profiles and errors should still name the model's own lines.
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
            values.update(zip(eqn.outvars, _run_equation(eqn, [read(var) for var in eqn.invars])))
    return [read(var) for var in jaxpr.outvars]


def _run_equation(eqn: core.JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
    rule = _RULES.get(eqn.primitive.name)
    if rule and any(isinstance(value, Adapted) for value in inputs):
        results = rule(eqn, inputs)
        if all(result is not None for result in results):
            return results
    return run_equation(eqn, [merged(value) for value in inputs])


# The product, which is what all the other rules lead up to.


def _dot_general(eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
    side = 1 if isinstance(inputs[1], Adapted) else 0
    weight, other = inputs[side], merged(inputs[1 - side])
    base = weight.cast_base()
    operands = [other, base] if side else [base, other]
    (product,) = run_equation(eqn, operands)

    (left_summed, right_summed), (left_shared, right_shared) = eqn.params["dimension_numbers"]
    left_rank, right_rank = map(np.ndim, operands)
    paired = dict(zip((*right_summed, *right_shared), (*left_summed, *left_shared)))
    left = list(range(left_rank))
    right = [paired.get(axis, left_rank + axis) for axis in range(right_rank)]
    result = [*left_shared, *[label for label in left + right if label not in paired.values()]]

    weight = weight.moved(base, lambda factor: factor.astype(base.dtype))
    own, others = (right, left) if side else (left, right)
    options = {"precision": eqn.params["precision"], "preferred_element_type": product.dtype}
    return [product + weight.change_to_product(own, Operand(other, others), result, **options)]


# Operations that leave the values as they are.


def _convert_element_type(eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
    dtype = eqn.params["new_dtype"]
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:  # That is quantizing.
        return _NOT_HANDLED
    (weight,) = inputs
    return [dataclasses.replace(weight, casts=(*weight.casts, dtype))]


def _rearranging(move_factor: Callable[..., jax.Array | None]) -> Rule:
    """The rule for an operation that takes its one result from the values of its first input."""

    def rule(eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        weight, *indices = inputs
        if not isinstance(weight, Adapted):
            return _NOT_HANDLED
        (base,) = run_equation(eqn, [weight.base, *indices])
        return [weight.moved(base, lambda factor: move_factor(eqn, factor, *indices))]

    return rule


def _shapes(eqn: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the first input and the first result."""
    return eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape


@_rearranging
def _identity(eqn: core.JaxprEqn, factor: jax.Array) -> jax.Array:
    return factor


@_rearranging
def _transpose(eqn: core.JaxprEqn, factor: jax.Array) -> jax.Array:
    return factor.transpose(*eqn.params["permutation"], -1)


@_rearranging
def _reshape(eqn: core.JaxprEqn, factor: jax.Array) -> jax.Array | None:
    also_transposes = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    return None if also_transposes else reshaped_factor(factor, *_shapes(eqn))


@_rearranging
def _broadcast_in_dim(eqn: core.JaxprEqn, factor: jax.Array) -> jax.Array:
    sizes = dict(zip(eqn.params["broadcast_dimensions"], factor.shape))
    shape = [sizes.get(axis, 1) for axis in range(len(eqn.params["shape"]))]
    return factor.reshape(*shape, factor.shape[-1])


@_rearranging
def _slice(eqn: core.JaxprEqn, factor: jax.Array) -> jax.Array:
    starts, ends, strides = (eqn.params[n] for n in ("start_indices", "limit_indices", "strides"))
    slices = map(slice, starts, ends, strides or [1] * len(starts))
    return factor[tuple(slice(None) if n == 1 else part for n, part in zip(factor.shape, slices))]


@_rearranging
def _dynamic_slice(eqn: core.JaxprEqn, factor: jax.Array, *starts: jax.Array) -> jax.Array:
    sizes = list(map(min, eqn.params["slice_sizes"], factor.shape))

    def take(x: jax.Array) -> jax.Array:
        # Along an axis of size 1, the start is clamped to 0.
        return jax.lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

    return jax.vmap(take, -1, -1)(factor)


@_rearranging
def _gather(eqn: core.JaxprEqn, factor: jax.Array, indices: jax.Array) -> jax.Array | None:
    numbers, (shape, _) = eqn.params["dimension_numbers"], _shapes(eqn)
    indexed = numbers.start_index_map
    if numbers.operand_batching_dims:
        return None
    if not all(factor.shape[axis] == shape[axis] for axis in indexed):
        if any(factor.shape[axis] > 1 for axis in indexed):
            return None
        # Every index would give the same, so one is enough.
        indices = jnp.zeros((*[1] * (indices.ndim - 1), len(indexed)), indices.dtype)
    sizes = list(map(min, eqn.params["slice_sizes"], factor.shape))

    def gather(x: jax.Array) -> jax.Array:
        return jax.lax.gather(x, indices, numbers, sizes, mode=eqn.params["mode"], fill_value=0)

    return jax.vmap(gather, -1, -1)(factor)


def _split(eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
    """This serves `unstack` too, which drops the axis."""
    (weight,) = inputs
    axis = eqn.params["axis"]
    bases = run_equation(eqn, [weight.base])

    def parts(factor: jax.Array) -> list[jax.Array]:
        if factor.shape[axis] > 1:
            return run_equation(eqn, [factor])
        return [factor if bases[0].ndim == weight.base.ndim else factor.squeeze(axis)] * len(bases)

    return [Adapted(*each, weight.casts) for each in zip(bases, parts(weight.a), parts(weight.b))]


def _concatenate(eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
    """A transparent `layer_stack` joins its layers in this way, or with `stack`."""
    like = next(value for value in inputs if isinstance(value, Adapted))

    def as_adapted(value: Value) -> Adapted:
        if isinstance(value, Adapted):
            return value
        return Adapted(value, jnp.zeros_like(like.a), jnp.zeros_like(like.b))

    def form(weight: Adapted) -> object:
        return weight.casts, [(x.shape, x.dtype) for x in (weight.base, weight.a, weight.b)]

    weights = [as_adapted(value) for value in inputs]
    joins_layers = eqn.primitive.name == "stack" or like.base.shape[eqn.params["dimension"]] == 1
    if not joins_layers or any(form(weight) != form(like) for weight in weights):
        return _NOT_HANDLED
    return [jax.tree.map(lambda *parts: run_equation(eqn, parts)[0], *weights)]


# Operations that hold a jaxpr.


def _jit(eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
    return _run(eqn.params["jaxpr"], inputs)


def _remat(eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
    body = functools.partial(_run_and_merge, eqn.params["jaxpr"])
    prevent_cse = bool(np.any(eqn.params["prevent_cse"]))
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])(*inputs)


def _cond(eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
    if eqn.params.get("branches_platforms"):
        return _NOT_HANDLED
    index, *arguments = inputs
    branches = [functools.partial(_run_and_merge, jaxpr) for jaxpr in eqn.params["branches"]]
    return jax.lax.switch(index, branches, *arguments)


def _scan(eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
    fixed_count, carried = scan_argument_counts(eqn)
    fixed, rest = inputs[:fixed_count], inputs[fixed_count:]
    length = eqn.params["length"]

    def for_each_step(leaf: jax.Array) -> jax.Array:
        return jnp.broadcast_to(leaf, (length, *leaf.shape[1:]))

    def step(carry: list[jax.Array], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        results = _run_and_merge(eqn.params["jaxpr"], *fixed, *carry, *slices)
        return results[:carried], results[carried:]

    carry, stacked = jax.lax.scan(
        step,
        [merged(value) for value in rest[:carried]],
        jax.tree.map(for_each_step, rest[carried:]),
        length=length,
        reverse=eqn.params["reverse"],
        unroll=eqn.params["unroll"],
    )
    return [*carry, *stacked]


_RULES: dict[str, Rule] = {
    "dot_general": _dot_general,
    "convert_element_type": _convert_element_type,
    **dict.fromkeys(["copy", "name", "pvary", "sharding_constraint"], _identity),
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast_in_dim,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "split": _split,
    "unstack": _split,
    "concatenate": _concatenate,
    "stack": _concatenate,
    "jit": _jit,
    "remat2": _remat,
    "cond": _cond,
    "scan": _scan,
}
