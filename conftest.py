"""Shared by the tests and by the examples in docstrings."""

import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest

import haiku_aux as hka

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(hk=hk, hka=hka, jax=jax, jnp=jnp, optax=optax)
