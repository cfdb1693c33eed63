"""Gives a wide model's parameters the initial distribution that muP asks for."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, NoReturn

import chex
import jax
import jax.numpy as jnp
import numpy as np

from haiku_aux._capture.initializer_runs import InitializerRun, InitializerRunner
from haiku_aux._capture.models import in_empty_transform
from haiku_aux._info import initializers
from haiku_aux._info.initializer_programs import InitializerProgram, ProgramSummary
from haiku_aux._info.record import Info, Mark
from haiku_aux.mup._growth import Growth, Pair, by_growth

_KEEP_TAG = "mup_keep_init"
_SAMPLES = 2**17
_SAMPLING_NOISE = 0.02  # Differences below this share of a deviation are taken for chance.
_FIXED_TOLERANCE = 0.15  # The power of the growth by which fixed values may miss their size.


class _Distribution(NamedTuple):
    """Fixed values have no spread to rescale, so only their root mean square is kept."""

    is_random: bool
    mean: float
    deviation: float
    noise: float = 1e-9


class TracingRunner(InitializerRunner):
    """Runs each initializer, and then traces it if it is not one of Haiku's."""

    def call(self, run: InitializerRun) -> Any:
        value = super().call(run)
        if not initializers.is_haikus(run.function):
            run.summary = InitializerProgram(run.function, run.shape, run.dtype).mark()
        return value


@dataclasses.dataclass
class Rescaler:
    """Remembers what it has sampled, since most parameters of a model are initialized alike."""

    _sampled: dict[ProgramSummary, _Distribution] = dataclasses.field(default_factory=dict)

    def rescaled(
        self, param: chex.Array, pair: Pair, recorded: Info, run: InitializerRun | None
    ) -> chex.Array:
        """The base's mean and deviation; in a hidden matrix, that over the root of its growth."""
        if pair.base.tags.get(_KEEP_TAG):
            return param
        base_mark = _initializer_mark(pair.base)
        if base_mark.kind == initializers.UNKNOWN:
            _refuse(pair, base_mark.data[0])
        # The base has shown that the creators at most cast, which a real `init` cannot show.
        _, wide_mark = initializers.describe_initializer(
            run and dataclasses.replace(run, at_most_cast=True)
        )
        if run is None or wide_mark.kind == initializers.UNKNOWN:
            _refuse(pair, wide_mark.data[0])
        if base_mark == wide_mark and not pair.grows:
            return param

        base, wide = (self._distribution(mark, pair, run) for mark in (base_mark, wide_mark))
        target = by_growth(recorded, _deviation_over_base)
        if not (base.is_random and wide.is_random):
            _check_fixed_values(pair, base, wide, target)
            return param
        noise = max(base.noise, wide.noise)
        base_mean, wide_mean = (_without_noise(each, noise) for each in (base, wide))
        if base_mean and pair.growth.is_hidden:
            _refuse(
                pair, "its mean is not zero, so a hidden matrix's output would grow with the width"
            )
        factor = target * base.deviation / wide.deviation
        if np.all(abs(factor - 1) < noise) and abs(base_mean - wide_mean) < noise * wide.deviation:
            return param
        if np.ndim(factor):
            factor = jnp.asarray(factor, param.dtype)
        if not (base_mean or wide_mean):
            return param * factor
        return (param - wide_mean) * factor + base_mean

    def _distribution(self, mark: Mark, pair: Pair, run: InitializerRun) -> _Distribution:
        if mark.kind == initializers.RANDOM:
            return _Distribution(True, *mark.data)
        if mark.kind == initializers.FIXED:
            return _Distribution(False, 0.0, *mark.data)
        summary = ProgramSummary(*mark.data)
        if summary not in self._sampled:
            self._sampled[summary] = _sample(_program_like(summary, pair, run), summary.scalars)
        return self._sampled[summary]


def _deviation_over_base(growth: Growth) -> float:
    return growth.fan_in**-0.5 if growth.is_hidden else 1.0


def _without_noise(distribution: _Distribution, noise: float) -> float:
    return distribution.mean if abs(distribution.mean) > noise * distribution.deviation else 0.0


def _initializer_mark(info: Info) -> Mark:
    found = (mark for mark in info.marks if mark.kind in initializers.KINDS)
    return next(found, Mark(initializers.UNKNOWN, ("`base` is from an earlier release",)))


def _refuse(pair: Pair, reason: str) -> NoReturn:
    raise ValueError(
        f"muP cannot scale the initializer of {pair.wide.path!r}: {reason}. Take `base` from "
        "`hka.describe`, and use one of `hk.initializers`, or a function of the shape, with Python "
        "or NumPy numbers. If the values are right as they are, say so with "
        f"`base = hka.retag(base, where, {_KEEP_TAG}=True)`."
    )


def _check_fixed_values(
    pair: Pair, base: _Distribution, wide: _Distribution, target: float | np.ndarray
) -> None:
    """Ones, identities and sinusoids are left as they are, if that gives the right size."""
    if base.is_random == wide.is_random and base.deviation == wide.deviation == 0:
        return
    allowed = max(*pair.growth, 1 / min(pair.growth)) ** _FIXED_TOLERANCE + wide.noise
    wanted = target * base.deviation
    is_near = np.all((wanted / allowed <= wide.deviation) & (wide.deviation <= wanted * allowed))
    if base.is_random != wide.is_random or not is_near:
        _refuse(
            pair,
            f"its values are fixed, with a size of {wide.deviation:.3g} where muP needs "
            f"{np.mean(wanted):.3g}",
        )


def _program_like(summary: ProgramSummary, pair: Pair, run: InitializerRun) -> InitializerProgram:
    """The wide model's initializer, traced to the program that `summary` was made of."""
    try:
        program = in_empty_transform(
            functools.partial(InitializerProgram, run.function, summary.shape, run.dtype)
        )
    except Exception as error:  # It is the user's code, on a shape that it may not expect.
        _refuse(pair, f"it cannot be traced again for the shape {summary.shape} ({error})")
    mark = program.mark()
    if mark.kind != initializers.PROGRAM or ProgramSummary(*mark.data).digest != summary.digest:
        _refuse(pair, "it computes something else than in `base`, not just with other numbers")
    return program


def _sample(program: InitializerProgram, scalars: tuple[float, ...]) -> _Distribution:
    count = math.ceil(_SAMPLES / math.prod(program.shape)) if program.is_random else 1
    draw = jax.jit(jax.vmap(lambda key: program.run(key, scalars)))
    with jax.core.eval_context():  # Real numbers, even under `jit` or `describe`.
        values = np.asarray(draw(jax.random.split(jax.random.key(0), count)))
    values = values.real.astype(np.float64)
    if program.is_random and values.std():
        return _Distribution(True, float(values.mean()), float(values.std()), _SAMPLING_NOISE)
    return _Distribution(False, 0.0, math.sqrt(np.mean(values**2)))
