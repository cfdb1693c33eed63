"""Times rivals in turn, so that a change in the machine's load hits them all alike."""

import statistics
import subprocess
import sys
import time

import jax

LIMIT = 60


def seconds(function, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def timed(function):
    """Its result, and the seconds that it took."""
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def medians(rivals, rounds):
    """The median of what each rival measures."""
    names, found = list(rivals), {name: [] for name in rivals}
    for turn in range(rounds):
        for name in names[::-1] if turn % 2 else names:
            found[name].append(rivals[name]())
    return {name: statistics.median(values) for name, values in found.items()}


def warm(rivals, rounds=7, calls=1):
    """Median seconds for a call, after one call that is not timed."""
    for function in rivals.values():
        seconds(function)
    return medians({n: lambda f=f: seconds(f, calls) for n, f in rivals.items()}, rounds)


def cold(module, model, names, rounds=3):
    """Median seconds for the first call in a fresh process. A rival past the limit runs once."""
    too_slow = set()

    def once(name):
        if name not in too_slow:
            command = [sys.executable, "-m", module, model, name]
            try:
                return float(subprocess.check_output(command, timeout=LIMIT))
            except subprocess.TimeoutExpired:
                too_slow.add(name)
        return float("inf")

    return medians({name: lambda name=name: once(name) for name in names}, rounds)


def show(value):
    if value == float("inf"):
        return f"over {LIMIT} s"
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("us", 1e6)
    return f"{value * scale:.3g} {unit}"


def shown(times):
    return {name: show(value) for name, value in times.items()}


def speedup(times, ours, rivals=None):
    """How many times as fast as the fastest rival."""
    fastest = min(times[name] for name in rivals or times if name != ours)
    return (
        f"over {LIMIT / times[ours]:.0f}x"
        if fastest == float("inf")
        else f"{fastest / times[ours]:.2f}x"
    )


def overhead(times, ours, rival):
    return f"{times[ours] / times[rival] - 1:+.0%}"


def stepping(step, state, *args):
    """A function that advances a state, which `step` takes first and may donate."""
    box = [state]

    def advance():
        box[0] = step(box[0], *args)
        return box[0]

    return advance
