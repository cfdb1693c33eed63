"""Work on whole trees, and how it grows with their size."""

import dataclasses
import gc
import pathlib
import tempfile
import tracemalloc

import jax
import numpy as np

import haiku_aux as hka
from benchmarks import models, timing


def jobs(count, path):
    model = models.haiku("mlp")
    info = hka.describe(model, models.example("mlp"))["mlp/~/linear_2"]["w"]

    def record(order):
        module = info.module._replace(name=f"m{order}")
        return dataclasses.replace(
            info, path=f"m{order}/w", shape=(4, 4), order=order, module=module
        )

    aux = {f"m{order}": {"w": record(order)} for order in range(count)}
    params = {module: {"w": np.zeros((4, 4), np.float32)} for module in aux}
    boxed, packed, text = hka.merge(params, aux), hka.pack(aux), hka.to_json(aux)
    weights, mesh = hka.where(role="weight"), jax.sharding.Mesh(jax.devices(), "x")
    hka.save(path, params, aux)
    return {
        "split": lambda: hka.split(boxed),
        "merge": lambda: hka.merge(params, aux),
        "pack": lambda: hka.pack(aux),
        "unpack": lambda: hka.unpack(packed),
        "mask": lambda: hka.mask(aux, weights),
        "retag": lambda: hka.retag(aux, weights, group="all"),
        "summary": lambda: str(hka.summary(aux)),
        "assert_compatible": lambda: hka.assert_compatible(params, aux),
        "to_json": lambda: hka.to_json(aux),
        "from_json": lambda: hka.from_json(text),
        "save": lambda: hka.save(path, params, aux),
        "load": lambda: hka.load(path),
        "restore": lambda: hka.restore(path, aux),
        "export": lambda: hka.export(params, aux, layout="torch"),
        "finetune": lambda: hka.finetune(model, aux, lora=weights),
        "layerwise_decay": lambda: hka.optim.layerwise_decay(aux, 0.9),
        "muon": lambda: hka.optim.muon(aux, 0.1, readout=None),
        "fsdp": lambda: hka.distributed.fsdp(aux, mesh, "x"),
        "shardings": lambda: hka.distributed.shardings(aux, mesh, {"in": None}),
    }


def peak(function):
    tracemalloc.start()
    function()
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return size


def seconds_for_a_call(small, large):
    """Both sides do equal work, or the collector's rare full passes would miss the small one."""

    def repeat(function, calls):
        for _ in range(calls):
            function()

    rivals = {"2,000": lambda: repeat(small, 10), "20,000": lambda: repeat(large, 1)}
    times = timing.warm(rivals, rounds=3)
    return times | {"2,000": times["2,000"] / 10}


def growth(folder):
    small, large = jobs(2_000, folder / "small"), jobs(20_000, folder / "large")
    for name in small:
        times = seconds_for_a_call(small[name], large[name])
        gc.disable()
        without_collector = seconds_for_a_call(small[name], large[name])
        gc.enable()
        ratios = {
            "time": times["20,000"] / times["2,000"],
            "time, collector off": without_collector["20,000"] / without_collector["2,000"],
            "memory": peak(large[name]) / peak(small[name]),
        }
        yield {"job": name, **timing.shown(times), **{k: f"{v:.1f}x" for k, v in ratios.items()}}


def tables():
    with tempfile.TemporaryDirectory() as folder:
        yield "Ten times as many parameters", list(growth(pathlib.Path(folder)))
