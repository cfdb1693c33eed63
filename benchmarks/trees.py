"""Work on whole trees: its growth with their size, and files beside safetensors alone."""

import dataclasses
import os
import pathlib
import tempfile
import tracemalloc

import jax.numpy as jnp
import numpy as np
import safetensors.flax
import safetensors.numpy

import haiku_aux as hka
from benchmarks import models, timing


def jobs(count, path):
    info = hka.describe(models.haiku("mlp"), models.example("mlp"))["mlp/~/linear_2"]["b"]
    aux = {
        f"m{i}": {
            "b": dataclasses.replace(
                info, path=f"m{i}/b", order=i, module=info.module._replace(name=f"m{i}")
            )
        }
        for i in range(count)
    }
    params = {module: {"b": np.zeros(10, np.float32)} for module in aux}
    boxed = hka.merge(params, aux)
    hka.save(path, params, aux)
    return {
        "split": lambda: hka.split(boxed),
        "merge": lambda: hka.merge(params, aux),
        "mask": lambda: hka.mask(aux, hka.where(role="bias")),
        "summary": lambda: str(hka.summary(aux)),
        "save": lambda: hka.save(path, params, aux),
        "load": lambda: hka.load(path),
    }


def peak(function):
    tracemalloc.start()
    function()
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return size


def growth(folder):
    small, large = jobs(10_000, folder / "small"), jobs(100_000, folder / "large")
    for name in small:
        pair = {"10,000": small[name], "100,000": large[name]}
        times = timing.warm({size: lambda f=f: bool(f()) for size, f in pair.items()}, rounds=3)
        ratios = {
            "time": times["100,000"] / times["10,000"],
            "memory": peak(large[name]) / peak(small[name]),
        }
        yield {"job": name, **timing.shown(times), **{k: f"{v:.1f}x" for k, v in ratios.items()}}


def files(folder):
    params = {f"m{i}": {"w": jnp.full((4096, 2048), i, jnp.float32)} for i in range(16)}
    aux = {module: {"w": 1} for module in params}
    flat = lambda: {module: np.asarray(bundle["w"]) for module, bundle in params.items()}

    def synced():
        safetensors.numpy.save_file(flat(), folder / "synced")
        with open(folder / "synced", "r+b") as file:
            os.fsync(file.fileno())

    def settled(function):
        os.sync()  # So that nobody pays for a rival's unwritten pages.
        return timing.seconds(function)

    saves = {
        "ours": lambda: hka.save(folder / "ours", params, aux),
        "safetensors": lambda: safetensors.numpy.save_file(flat(), folder / "plain"),
        "safetensors, then fsync": synced,
    }
    times = timing.medians({n: lambda f=f: settled(f) for n, f in saves.items()}, rounds=5)
    loads = {
        "ours": lambda: hka.load(folder / "ours"),
        "safetensors": lambda: safetensors.flax.load_file(folder / "plain"),
    }
    for job, found in [("save", times), ("load", timing.warm(loads))]:
        for rival in list(found)[1:]:
            yield {
                "job": job,
                "ours": timing.show(found["ours"]),
                "rival": f"{rival}: {timing.show(found[rival])}",
                "cost": timing.overhead(found, "ours", rival),
            }


def tables():
    with tempfile.TemporaryDirectory() as folder:
        yield "Ten times as many parameters", list(growth(pathlib.Path(folder)))
        yield "512 MiB in 16 arrays", list(files(pathlib.Path(folder)))
