"""Shared by the tests and by the examples in docstrings."""

import os
import re

import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest

import haiku_aux as hka

collect_ignore = ["tests/torch_reference.py"]

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.
jax.config.update("jax_num_cpu_devices", 8)
# Comparisons with NumPy need full precision, which is not the default on a GPU.
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_collection_modifyitems(items):
    """Only CPU devices can be simulated. A test that needs several says so in its name."""
    if jax.device_count() < 8:
        for item in items:
            if re.search("distributed|divided|pmap|shard_map|sharding|devices", item.nodeid):
                item.add_marker(pytest.mark.skip("It needs 8 devices. Set JAX_PLATFORMS=cpu."))


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    """Eager JAX compiles a `scan` anew at each call, which would be a third of the suite's time."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(hk=hk, hka=hka, jax=jax, jnp=jnp, optax=optax)
