"""The coordinate check: under muP, activations keep their size as the model widens."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tabulate import tabulate

from haiku_aux._capture import haiku_internals, models
from haiku_aux._capture.models import AnyModel, Arguments
from haiku_aux._errors import listing
from haiku_aux._info.complete import ensure_wrapped
from haiku_aux._info.describe import describe
from haiku_aux._info.lookup import find_info
from haiku_aux._tree.paths import Tree, by_key, map_paths
from haiku_aux._tree.split import split
from haiku_aux.mup._growth import Pair
from haiku_aux.mup._markers import markers_of

# Limits on the power of the width that a module's output follows.
_HIGHEST = 0.25  # A mistake grows as the root of the width, or faster.
_LOWEST = -0.75  # Queries and a fresh readout rightly shrink as its root.
_LOWEST_IF_STEADY = -0.15


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CoordCheck:
    """What `coord_check` found. Print it for the verdict.

    Attributes:
        widths: the widths tried.
        sizes: for each module, its mean absolute output, as an array of [width, step].
        steady: the modules that must not shrink at all before the first update.
    """

    widths: tuple[int, ...]
    sizes: dict[str, np.ndarray]
    steady: frozenset[str] = frozenset()

    @property
    def slopes(self) -> dict[str, np.ndarray]:
        """For each module and step, the power of the width that its size follows."""
        centred = np.log(self.widths) - np.log(self.widths).mean()
        least_squares = centred / (centred @ centred)
        with np.errstate(invalid="ignore"):
            return {name: least_squares @ np.log(size + 1e-30) for name, size in self.sizes.items()}

    @property
    def failures(self) -> list[str]:
        """The modules that grow, vanish or are not finite."""

        def passes(name: str, slopes: np.ndarray) -> bool:
            starts_right = name not in self.steady or slopes[0] > _LOWEST_IF_STEADY
            return bool(starts_right and slopes.max() < _HIGHEST and slopes[-1] > _LOWEST)

        return [name for name, slopes in self.slopes.items() if not passes(name, slopes)]

    @property
    def flat(self) -> bool:
        """The verdict."""
        return not self.failures

    def __repr__(self) -> str:
        rows = [[n, *self.sizes[n][:, -1], slopes.max()] for n, slopes in self.slopes.items()]
        table = tabulate(
            rows, ["last step, at width", *map(str, self.widths), "top slope"], floatfmt=".3g"
        )
        verdict = "Flat." if self.flat else f"Not flat: {listing(self.failures)}."
        return f"{table}\n{verdict}"

    def plot(self) -> Any:
        """A matplotlib figure of size against width, a panel for each step. Needs `[plot]`."""
        from matplotlib.figure import Figure

        steps, failures = next(iter(self.sizes.values())).shape[1], self.failures
        figure = Figure(figsize=(2.5 * steps + 2.5, 3.2), layout="constrained")
        panels = figure.subplots(1, steps, sharey=True, squeeze=False)[0]
        for step, panel in enumerate(panels):
            for name, sizes in self.sizes.items():
                style = "--" if name in failures else "-"
                panel.loglog(self.widths, sizes[:, step], style, marker=".", label=f" {name}")
            panel.set(title=f"step {step}", xlabel="width")
            panel.set_xticks(self.widths, map(str, self.widths))
            panel.set_xticks([], minor=True)
        panels[0].set_ylabel("mean absolute output")
        if len(self.sizes) <= 16:
            figure.legend(handles=panels[0].lines, loc="outside right center", fontsize=7)
        figure.suptitle("Flat" if self.flat else "Not flat (dashed)")
        return figure


def coord_check(
    build: Callable[[int], AnyModel],
    optimizer: Callable[[Tree], optax.GradientTransformation],
    loss: Callable[[Any], jax.Array],
    /,
    *args: object,
    widths: Sequence[int],
    steps: int = 4,
    seeds: int = 3,
    **kwargs: object,
) -> CoordCheck:
    """Trains at each width for a few steps on one batch, and measures every module's output.

    Args:
        build: gives the transformed model for a width.
        optimizer: gives the optimizer for an aux tree. A large learning rate shows faults best.
        loss: a scalar function of the model's output.
        *args: the model's arguments, as are `**kwargs`.
        widths: two or more.
        steps: how many times to measure; the first is before any update.
        seeds: how many runs to average.

    Returns:
        An object with `sizes`, `slopes`, `failures`, the verdict `flat`, and `plot()`.
    """
    if len(set(widths)) < 2 or steps < 2 or seeds < 1:
        raise ValueError("`coord_check` needs at least two widths, two steps and one seed.")
    arguments = Arguments(args, kwargs)
    by_width = {width: ensure_wrapped(build(width)) for width in widths}  # type: ignore[type-var]
    runs = [_measure(by_width[w], optimizer, loss, arguments, steps, seeds) for w in widths]
    names = [name for name in runs[0] if all(name in run for run in runs)]
    sizes = {name: np.stack([run[name] for run in runs]) for name in names}
    narrow, wide = (describe(by_width[w], *args, **kwargs) for w in (min(widths), max(widths)))  # type: ignore[type-var]
    return CoordCheck(tuple(widths), sizes, _steady_modules(names, narrow, wide))


def _steady_modules(names: list[str], narrow: Tree, wide: Tree) -> frozenset[str]:
    """The wide modules that come before the first readout or query, which muP itself shrinks."""
    narrow_infos, wide_infos = (by_key(map_paths(find_info, aux)) for aux in (narrow, wide))
    pairs = []
    for key, base in narrow_infos.items():
        info = wide_infos.get(key)
        if base is None or info is None:
            return frozenset()
        pairs.append(Pair(base, info))

    def may_shrink(pair: Pair) -> bool:
        is_unclear = pair.grows and pair.base.role == "unknown"
        return is_unclear or pair.growth.is_narrowing or bool(markers_of([pair.base]))

    end = min((pair.base.order for pair in pairs if may_shrink(pair)), default=len(pairs))

    def is_steady(name: str) -> bool:
        inside = [pair for pair in pairs if f"/{name}/" in f"/{pair.base.path}"]
        is_early = all(pair.base.order < end for pair in inside)
        return is_early and any(pair.growth.fan_out != 1 for pair in inside)

    return frozenset(filter(is_steady, names))


class _Recorder:
    """Collects the mean absolute output of each module, by step, from inside a jitted run."""

    def __init__(self) -> None:
        self.sizes: dict[str, dict[int, list[float]]] = {}

    def record(self, name: str, step: jax.Array, output: chex.ArrayTree) -> None:
        arrays = [leaf for leaf in jax.tree.leaves(output) if isinstance(leaf, jax.Array)]
        sizes = [jnp.abs(x).mean(dtype=float) for x in arrays if jnp.issubdtype(x, jnp.inexact)]
        if sizes:
            by_step = self.sizes.setdefault(name, collections.defaultdict(list))

            def keep(step: chex.Array, size: chex.Array) -> None:
                by_step[int(step)].append(float(size))

            # A callback reaches out of `scan` and `remat`, where a returned value could not.
            jax.debug.callback(keep, step, sum(sizes) / len(sizes))

    def intercept(
        self,
        step: jax.Array,
        next_method: Callable[..., Any],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        context: hk.MethodContext,
    ) -> Any:
        output = next_method(*args, **kwargs)
        if context.method_name == "__call__" and not haiku_internals.is_lift(context.module):
            self.record(context.module.module_name, step, output)
        return output


def _measure(
    model: AnyModel,
    optimizer: Callable[[Tree], optax.GradientTransformation],
    loss: Callable[[Any], jax.Array],
    arguments: Arguments,
    steps: int,
    seeds: int,
) -> dict[str, np.ndarray]:
    """For each module, its size at each step."""
    recorder = _Recorder()

    def objective(
        params: Tree, state: Tree, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, Tree]:
        with hk.intercept_methods(functools.partial(recorder.intercept, step)):
            output, state = models.call_apply(model, params, state, key, arguments)
        recorder.record("(output)", step, output)
        return loss(output), state

    @jax.jit
    def train(key: jax.Array) -> None:
        result = model.init(key, *arguments.args, **arguments.kwargs)
        boxed, state = models.params_and_state(model, result)
        params, aux = split(boxed)
        tx = optimizer(aux)

        def update(carry: tuple[Any, ...], step: jax.Array) -> tuple[tuple[Any, ...], None]:
            params, state, moments = carry
            gradient = jax.grad(objective, has_aux=True)
            grads, state = gradient(params, state, jax.random.fold_in(key, step), step)
            updates, moments = tx.update(grads, moments, params)
            return (optax.apply_updates(params, updates), state, moments), None

        jax.lax.scan(update, (params, state, tx.init(params)), jnp.arange(steps))

    for seed in range(seeds):
        train(jax.random.key(seed))
    jax.effects_barrier()
    return {
        name: np.array([np.mean(by_step[step]) for step in range(steps)])
        for name, by_step in recorder.sizes.items()
        if by_step
    }
