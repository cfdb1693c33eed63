import functools
import json
import socket
import subprocess
import sys

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import haiku_aux as hka
from haiku_aux import distributed, optim, where
from tests.models import KEY, TOKENS, assert_identical, cases, describe, flat, transformer
from tests.training import HEAD, IN_TWO_PROCESSES, MODEL, OPTIMIZERS, X, step_of, train

MESHES = pytest.mark.parametrize(
    "make_mesh",
    [jax.make_mesh, lambda shape, names: Mesh(np.reshape(jax.devices(), shape), names)],
    ids=["make_mesh", "Mesh"],
)


@functools.cache
def on_one_device(name):
    return train(name, parallel=False)


@pytest.mark.parametrize("name", cases(OPTIMIZERS, quick=["layerwise_decay", "divided_muon"]))
def test_pmap_gives_the_losses_of_one_device(name):
    expected = on_one_device(name)
    assert expected[3] < expected[0]
    np.testing.assert_allclose(train(name, parallel=True), expected, rtol=1e-4)


@pytest.mark.exhaustive
def test_two_processes_give_the_losses_of_one_device(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.training", str(port)]
    processes = [subprocess.Popen([*command, str(i), tmp_path / str(i)]) for i in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for i in range(2):
        results = json.loads((tmp_path / str(i)).read_text())
        for name in IN_TWO_PROCESSES:
            np.testing.assert_allclose(results[name], on_one_device(name), rtol=1e-4)


@pytest.mark.parametrize("count", [1, 3, 8])
def test_replicate_and_back(count):
    tree = {"step": 3, "w": jnp.arange(8.0), "aux": hka.pack({"m": {"w": ("a", np.ones(2))}})}
    devices = jax.devices()[-count:]
    copies = distributed.replicate({**tree, "key": KEY}, devices)
    assert [shard.device for shard in copies["w"].addressable_shards] == devices
    back = distributed.unreplicate(jax.pmap(lambda t: t, devices=devices, donate_argnums=0)(copies))
    assert back.pop("key") == KEY
    assert_identical(back, jax.tree.map(jnp.asarray, tree))
    with pytest.raises(ValueError, match="no device axis"):
        distributed.unreplicate(back)


def test_replicating_bare_aux_points_to_pack():
    with pytest.raises(TypeError, match=r"linear.*hka\.pack"):
        distributed.replicate(hka.describe(MODEL, X))


def share_of_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


@pytest.mark.exhaustive
@MESHES
@pytest.mark.parametrize("plan", ["fsdp", "rules"])
def test_a_model_is_created_sharded_and_trains(make_mesh, plan):
    model = hka.wrap(hk.without_apply_rng(hk.transform(transformer(128, depth=2, stacked=True))))
    aux = hka.describe(model, TOKENS)
    if plan == "fsdp":
        placed = distributed.fsdp(aux, make_mesh((8,), ("data",)), "data")
    else:
        rules = {"in": "data", "embed": "data", "out": "model", "heads": "model", "vocab": "model"}
        placed = distributed.shardings(aux, make_mesh((2, 4), ("data", "model")), rules)
    init = lambda key: hka.split(model.init(key, TOKENS))[0]
    params, whole = jax.jit(init, out_shardings=placed)(KEY), jax.jit(init)(KEY)
    assert_identical(params, whole)
    tx = optax.adamw(0.1)
    state = jax.jit(tx.init, out_shardings=distributed.optimizer_shardings(tx, aux, placed))(params)
    assert 1 / 8 <= share_of_one_device((params, state)) < 1.1 / 8
    norm = jax.jit(lambda p: optax.tree.norm(jax.grad(lambda p: model.apply(p, TOKENS).var())(p)))
    np.testing.assert_allclose(norm(params), norm(whole), rtol=1e-4)


def test_fsdp_choices():
    def spec(shape, stack=()):
        info = hka.Info(
            "m/w",
            stack + shape,
            np.dtype("float32"),
            (None,) * len(stack + shape),
            0,
            stack_shape=stack,
        )
        return distributed.fsdp({"m": {"w": info}}, Mesh(jax.devices(), "d"), "d")["m"]["w"].spec

    assert spec((64, 128)) == P(None, "d")
    assert spec((64, 129)) == P("d", None)
    assert spec((40, 33), stack=(256,)) == P(None, "d", None)
    assert (
        spec((63, 129), stack=(8,)) == spec((8, 8)) == spec((64,), stack=(256,)) == spec(()) == P()
    )


FACTORED = optax.adafactor(0.1, min_dim_size_to_factor=8)
STATES = {
    **OPTIMIZERS,
    "adamw": lambda aux: optax.inject_hyperparams(optax.adamw)(0.1),
    "adafactor": lambda aux: FACTORED,
    "adafactor_by_layer": lambda aux: optim.per_parameter(aux, lambda _: FACTORED),
    "optax_muon": lambda aux: optax.contrib.muon(0.1),
    "multisteps": lambda aux: optax.MultiSteps(optax.adam(0.1), 2),
    "partition": lambda aux: optax.partition(
        {True: optax.adam(0.1), False: optax.lion(0.1)}, hka.mask(aux, HEAD)
    ),
}


@pytest.mark.parametrize("name", cases(STATES, quick=list(STATES)[::2]))
def test_optimizer_state_follows_its_parameters(name):
    params, aux = hka.split(MODEL.init(KEY, X))
    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
    placed = distributed.shardings(aux, mesh, {"in": "a", "out": "b"})
    tx, params = STATES[name](aux), jax.device_put(params, placed)
    state = jax.jit(tx.init, out_shardings=distributed.optimizer_shardings(tx, aux, placed))(params)
    for path, leaf in jax.tree.leaves_with_path(state):
        assert len(leaf.sharding.device_set) == 8
        assert leaf.size < 8 or not leaf.sharding.is_fully_replicated, path
    # Left to itself, XLA shards the new moments as their gradients: the same layout.
    _, updated = jax.jit(tx.update)(params, state, params)
    for (path, ours), xlas in zip(jax.tree.leaves_with_path(state), jax.tree.leaves(updated)):
        assert ours.size < 8 or ours.sharding.is_equivalent_to(xlas.sharding, ours.ndim), path


@MESHES
@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"haeds": "model"}, "Did you mean 'heads'"),
        ({"vocab": "modle"}, "embed/embeddings.*Did you mean 'model'"),
        ({"in": "model", "out": ("data", "model")}, "/w'.*'model' twice"),
        ({"vocab": "model"}, "'vocab' of 'embed/embeddings' has size 26"),
    ],
)
def test_bad_rules_raise(make_mesh, rules, message):
    aux = describe(transformer(vocab=26), TOKENS)
    with pytest.raises(ValueError, match=message):
        distributed.shardings(aux, make_mesh((2, 4), ("data", "model")), rules)


def test_orbax_resumes_bit_for_bit_and_on_fewer_devices(tmp_path):
    def setting(aux, count):
        tx = optim.freeze(OPTIMIZERS["muon"](aux), aux, where(path="head/b"))
        placed = distributed.fsdp(aux, Mesh(jax.devices()[:count], "data"), "data", min_size=0)
        both = (placed, distributed.optimizer_shardings(tx, aux, placed))
        step = jax.jit(lambda s: step_of(tx)((*s, None), X)[0][:2], out_shardings=both)
        init = lambda: (p := hka.split(MODEL.init(KEY, X))[0], tx.init(p))
        return jax.jit(init, out_shardings=both), step

    aux = hka.retag(hka.describe(MODEL, X), HEAD, note=("kept", 1))
    init, step = setting(aux, 8)
    halfway = step(step(init()))
    with ocp.CheckpointManager(tmp_path) as manager:
        items = {
            "state": ocp.args.StandardSave(halfway),
            "aux": ocp.args.JsonSave({"json": hka.to_json(aux)}),
        }
        manager.save(2, args=ocp.args.Composite(**items))

    with ocp.CheckpointManager(tmp_path) as manager:
        restore = lambda **items: manager.restore(2, args=ocp.args.Composite(**items))
        loaded = hka.from_json(restore(aux=ocp.args.JsonRestore()).aux["json"])
        assert loaded == aux
        for count in (8, 2):
            init, resumed = setting(loaded, count)
            state = restore(state=ocp.args.StandardRestore(init.eval_shape())).state
            assert_identical(state, halfway)
            assert {len(x.sharding.device_set) for x in flat(state[0]).values()} == {count}
            if count == 8:
                assert_identical(resumed(resumed(state)), step(step(halfway)))


@pytest.mark.parametrize(
    "array",
    [
        np.ones((8, 4)),
        jnp.ones((8, 4)),
        jnp.ones((1, 4)),
        jax.device_put(np.ones((8, 8)), jax.NamedSharding(Mesh(jax.devices(), "d"), P())),
        jax.device_put(np.ones((8, 8)), jax.NamedSharding(Mesh(jax.devices(), "d"), P(None, "d"))),
    ],
)
def test_unreplicate_refuses_what_was_never_replicated(array):
    with pytest.raises(ValueError, match=r"\['w'\].*no device axis"):
        distributed.unreplicate({"w": array})


def test_shardings_can_be_planned_on_an_abstract_mesh():
    aux, mesh = hka.describe(MODEL, X), jax.sharding.AbstractMesh((4, 8), ("data", "model"))
    placed = distributed.fsdp(aux, mesh, ("data", "model"), min_size=0)
    assert placed["head"]["w"].shard_shape((32, 8)) == (1, 8)
    assert distributed.optimizer_shardings(optax.adam(1), aux, placed)[0].mu == placed
    assert distributed.shardings(aux, mesh, {"out": "model"})["head"]["w"].spec == P(None, "model")
