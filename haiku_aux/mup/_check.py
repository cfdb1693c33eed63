"""The coordinate check: under muP, activations keep their size as the model widens."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tabulate import tabulate

from haiku_aux._core import calls, internals
from haiku_aux._core.errors import listing
from haiku_aux._core.tree import Tree, split
from haiku_aux._core.wrap import check_model, is_wrapped
from haiku_aux._info.wrap import wrap

# A mistake grows as the root of the width, or faster. Queries and a fresh readout shrink so.
_HIGHEST, _LOWEST = 0.25, -0.75


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CoordCheck:
    """What `coord_check` found. Print it for the verdict.

    Attributes:
        widths: the widths tried.
        sizes: for each module, its mean absolute output, as an array of [width, step].
    """

    widths: tuple[int, ...]
    sizes: dict[str, np.ndarray]

    @property
    def slopes(self) -> dict[str, np.ndarray]:
        """For each module and step, the power of the width that its size follows."""
        x = np.log(self.widths) - np.log(self.widths).mean()
        with np.errstate(invalid="ignore"):
            return {name: x @ np.log(s + 1e-30) / (x @ x) for name, s in self.sizes.items()}

    @property
    def failures(self) -> list[str]:
        """The modules that grow, vanish or are not finite."""
        return [n for n, s in self.slopes.items() if not (s.max() < _HIGHEST and s[-1] > _LOWEST)]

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
    build: Callable[[int], Any],
    optimizer: Callable[[Tree], optax.GradientTransformation],
    loss: Callable[[Any], jax.Array],
    /,
    *args: Any,
    widths: Sequence[int],
    steps: int = 4,
    seeds: int = 3,
    **kwargs: Any,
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
    runs = [_measure(build(w), optimizer, loss, args, kwargs, steps, seeds) for w in widths]
    names = [name for name in runs[0] if all(name in run for run in runs)]
    return CoordCheck(
        tuple(widths), {name: np.stack([run[name] for run in runs]) for name in names}
    )


def _measure(
    model: Any, optimizer: Any, loss: Any, args: Any, kwargs: Any, steps: int, seeds: int
) -> dict[str, np.ndarray]:
    check_model(model)
    model = model if is_wrapped(model) else wrap(model)
    found: dict[str, Any] = {}

    def record(name: str, step: Any, output: Any) -> None:
        def keep(step: Any, size: Any) -> None:
            found[name][int(step)].append(float(size))

        leaves = [x for x in jax.tree.leaves(output) if isinstance(x, jax.Array)]
        if sizes := [
            jnp.abs(x).mean(dtype=float) for x in leaves if jnp.issubdtype(x, jnp.inexact)
        ]:
            found.setdefault(name, collections.defaultdict(list))
            # A callback reaches out of `scan` and `remat`, where a returned value could not.
            jax.debug.callback(keep, step, sum(sizes) / len(sizes))

    def watch(step: Any, next_method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        output = next_method(*args, **kwargs)
        if context.method_name == "__call__" and not internals.is_lift(context.module):
            record(context.module.module_name, step, output)
        return output

    def objective(params: Any, state: Any, key: Any, step: Any) -> Any:
        with hk.intercept_methods(functools.partial(watch, step)):
            output, state = calls.output_and_state(model, params, state, key, args, kwargs)
        record("(output)", step, output)
        return loss(output), state

    @jax.jit
    def train(key: Any) -> None:
        boxed, state = calls.params_and_state(model, model.init(key, *args, **kwargs))
        params, aux = split(boxed)
        tx = optimizer(aux)

        def update(carry: Any, step: Any) -> Any:
            params, state, moments = carry
            grad = jax.grad(objective, has_aux=True)
            grads, state = grad(params, state, jax.random.fold_in(key, step), step)
            updates, moments = tx.update(grads, moments, params)
            return (optax.apply_updates(params, updates), state, moments), None

        jax.lax.scan(update, (params, state, tx.init(params)), jnp.arange(steps))

    for seed in range(seeds):
        train(jax.random.key(seed))
    jax.effects_barrier()
    return {
        name: np.array([np.mean(each[s]) for s in range(steps)])
        for name, each in found.items()
        if each
    }
