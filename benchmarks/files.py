"""Saving, loading and restoring 1 GB, beside safetensors alone."""

import os
import pathlib
import subprocess
import sys
import tempfile

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax
import safetensors.numpy

import haiku_aux as hka
from benchmarks import timing

LAYERS, WIDTH = 60, 2048


def describe(stacked):
    layer = lambda x: hk.Linear(WIDTH, with_bias=False)(x)
    stack = lambda: (
        hk.layer_stack(LAYERS, name="s")(layer) if stacked else hk.Sequential([layer] * LAYERS)
    )
    return hka.describe(hk.transform(lambda x: stack()(x)), np.ones(WIDTH, np.float32))


def readers(folder):
    """Each job, done by us and by its rival."""
    aux, stacked_aux, path = describe(False), describe(True), folder / "plain"
    read = lambda: safetensors.numpy.load_file(path)
    rename = {"sequential/linear_{i}/w": "s/linear/w"}
    return {
        "load": (lambda: hka.load(folder / "ours"), lambda: safetensors.flax.load_file(path)),
        "restore": (
            lambda: hka.restore(path, aux, layout="haiku").params,
            lambda: jax.device_put(read()),
        ),
        "restore, transposing": (
            lambda: hka.restore(path, aux, layout="torch").params,
            lambda: jax.device_put({name: w.T for name, w in read().items()}),
        ),
        "restore, stacking": (
            lambda: hka.restore(path, stacked_aux, rename=rename, layout="haiku").params,
            lambda: jax.device_put(np.stack(list(read().values()))),
        ),
    }


def writers(folder):
    aux = describe(False)
    params = jax.tree.map(lambda info: jnp.full(info.shape, info.order, info.dtype), aux)

    def plain():
        tensors = {f"{module}/w": np.asarray(bundle["w"]) for module, bundle in params.items()}
        safetensors.numpy.save_file(tensors, folder / "plain")

    def synced():
        plain()
        with open(folder / "plain", "r+b") as file:
            os.fsync(file.fileno())

    save = lambda: hka.save(folder / "ours", params, aux)
    transposed = lambda: {m: np.ascontiguousarray(np.asarray(b["w"]).T) for m, b in params.items()}
    return {
        "save": (save, plain),
        "save, with fsync in both": (save, synced),
        "export, transposing": (lambda: hka.export(params, aux, layout="torch"), transposed),
    }


def row(job, pair):
    def settled(function):
        os.sync()  # So that nobody pays for a rival's unwritten pages.
        return timing.seconds(function)

    times = timing.medians({n: lambda f=f: settled(f) for n, f in zip(("ours", "rival"), pair)}, 5)
    return {"job": job, **timing.shown(times), "cost": timing.overhead(times, "ours", "rival")}


def peak_memory(folder, job):
    """The growth of a fresh process, over the size of the result."""
    command = [sys.executable, "-m", __name__, folder, job]
    ours, rival = (float(subprocess.check_output([*command, side])) for side in "01")
    return {"peak memory": f"{ours:.2f}", "rival's": f"{rival:.2f}"}


def tables():
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        rows = [row(job, pair) for job, pair in writers(folder).items()]
        rows += [row(job, pair) | peak_memory(folder, job) for job, pair in readers(folder).items()]
        yield f"{LAYERS} matrices of {WIDTH} x {WIDTH}", rows


def peak_kilobytes():
    """On Linux. `getrusage` would count the parent's memory too."""
    return int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    function = readers(pathlib.Path(sys.argv[1]))[sys.argv[2]][int(sys.argv[3])]
    before = peak_kilobytes()
    jax.block_until_ready(function())
    print((peak_kilobytes() - before) * 1024 / (LAYERS * WIDTH**2 * 4))
