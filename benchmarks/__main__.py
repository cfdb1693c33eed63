"""Runs the benchmarks: all of them, or those named on the command line."""

import importlib
import os
import platform
import sys

import jax
from tabulate import tabulate

JOBS = ["divided", "lora", "step", "optimizers", "files", "init", "describe", "trees"]

if unknown := set(sys.argv[1:]) - set(JOBS):
    sys.exit(f"No benchmark named {', '.join(unknown)}. Choose from: {', '.join(JOBS)}.")
jax.config.update("jax_num_cpu_devices", 4)
print(
    f"Python {platform.python_version()}, jax {jax.__version__}, {jax.default_backend()}, "
    f"{os.cpu_count()} cores, {platform.machine()}"
)
for job in sys.argv[1:] or JOBS:
    for title, rows in importlib.import_module(f"benchmarks.{job}").tables():
        table = tabulate(rows, "keys", "github", disable_numparse=True)
        print(f"\n{title}\n\n{table}", flush=True)
