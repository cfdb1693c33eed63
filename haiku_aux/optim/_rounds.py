"""Runs the rounds of a divided update. In each, every device has other work, in one program."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from haiku_aux._capture import jax_internals
from haiku_aux._tree.paths import Key
from haiku_aux.optim._divided_state import StateShare
from haiku_aux.optim._division import Piece
from haiku_aux.optim._packing import Buffers, Form, Packing, join


class Job(NamedTuple):
    """What it takes to update a piece, besides its state."""

    function: Callable[..., tuple[Any, Any]]  # From the state and `inputs`, to update and state.
    inputs: Callable[[], tuple[Any, Any]]  # Slices out the gradient and the parameter.


class _Packed(NamedTuple):
    packing: Packing
    buffers: Buffers


def on_each_device(function: Callable[[int], Any], axis: Hashable) -> Any:
    """`function(index)`, of which each device runs only its own case."""

    def branch(device: int) -> Any:
        return jax.tree.map(lambda leaf: jax_internals.varying(leaf, axis), function(device))

    branches = [functools.partial(branch, device) for device in range(jax.lax.axis_size(axis))]
    return jax.lax.switch(jax.lax.axis_index(axis), branches)


def update_and_gather(
    job_of: Callable[[Piece], Job], state: StateShare, axis: Hashable
) -> tuple[dict[Key, Any], StateShare]:
    """The whole updates, and this device's new state."""
    updates, states = [], []
    for packing, buffers in zip(state.rounds, state.buffers):
        jobs = [list(map(job_of, own)) for own in packing.pieces]
        run = _run_like_jobs if _are_alike(jobs, packing) else _run_any_jobs
        own_updates, new_state = run(jobs, _Packed(packing, buffers), axis)
        updates.append(own_updates)
        states.append(new_state)
    gathered = [jax.lax.all_gather(own.buffers, axis, to="invarying") for own in updates]
    whole = join([own.packing for own in updates], gathered, jnp)

    state = dataclasses.replace(state, buffers=tuple(new.buffers for new in states))
    rounds = tuple(new.packing for new in states)
    if rounds != state.rounds:  # Otherwise `pmap` meets the same object, and compares it at once.
        state = dataclasses.replace(state, rounds=rounds)
    return {param.key: update for param, update in whole.items()}, state


def _are_alike(jobs: list[list[Job]], packing: Packing) -> bool:
    """Whether every device runs the same function once, on arrays of the same shapes."""
    if any(len(own) != 1 for own in jobs) or len({job.function for (job,) in jobs}) > 1:
        return False
    input_forms = {Form.of(jax.eval_shape(job.inputs), stack_rank=0) for (job,) in jobs}
    return len(input_forms) == 1 and len(set(packing.forms)) == 1


def _run_like_jobs(jobs: list[list[Job]], state: _Packed, axis: Hashable) -> tuple[_Packed, ...]:
    """Only the inputs differ by device, so the function is compiled once."""
    inputs = on_each_device(lambda device: jobs[device][0].inputs(), axis)
    (old_state,) = state.packing.unpack(state.buffers, device=0)
    results = jobs[0][0].function(old_state, *inputs)
    packings = [Packing.of(state.packing.pieces, [[tree]] * len(jobs)) for tree in results]
    return tuple(_Packed(each, each.pack([tree], jnp)) for each, tree in zip(packings, results))


def _run_any_jobs(jobs: list[list[Job]], state: _Packed, axis: Hashable) -> tuple[_Packed, ...]:
    def work_of(device: int) -> tuple[list[Any], list[Any]]:
        old_states = state.packing.unpack(state.buffers, device)
        pairs = [job.function(old, *job.inputs()) for job, old in zip(jobs[device], old_states)]
        return [update for update, _ in pairs], [new_state for _, new_state in pairs]

    # The buffers must suit the results of all devices. With `jit`, each is still traced only once.
    work = [jax.jit(functools.partial(work_of, device)) for device in range(len(jobs))]
    shapes = zip(*[each.eval_shape() for each in work])
    packings = [Packing.of(state.packing.pieces, trees) for trees in shapes]

    def packed_work_of(device: int) -> list[Buffers]:
        return [packing.pack(trees, jnp) for packing, trees in zip(packings, work[device]())]

    return tuple(map(_Packed, packings, on_each_device(packed_work_of, axis)))
