"""Trains one unedited transformer by pmap, by FSDP and on a mesh; then saves and resumes it."""

import pathlib
import tempfile
from pydoc_data.topics import topics

import haiku as hk
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from char_model import batches, forward
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import haiku_aux as hka
from haiku_aux import distributed

jax.config.update("jax_num_cpu_devices", 8)
devices = jax.devices("cpu")

model = hka.wrap(hk.without_apply_rng(hk.transform(forward)))
data = batches("\n".join(topics.values()), 20)
aux = hka.describe(model, data[0])
tx = optax.adamw(3e-3, mask=hka.mask(aux, hka.where(role="weight")))


def init():
    params, _ = hka.split(model.init(jax.random.key(0), data[0]))
    return params, tx.init(params)


def step(state, batch, axis=()):
    params, moments = state
    loss, grads = jax.lax.pmean(jax.value_and_grad(model.apply)(params, batch), axis)
    updates, moments = tx.update(grads, moments, params)
    return (optax.apply_updates(params, updates), moments), loss


def train(step, state, data):
    for batch in data:
        state, loss = jax.block_until_ready(step(state, batch))
    return state, np.mean(loss)


def report(name, state, loss, copies=1):
    leaves = jax.tree.leaves(state)
    share = sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)
    print(f"{name:14} loss {loss:.4f}  one device holds {share * copies:.0%}", flush=True)


def sharded(mesh, placed):
    """`init` and `step`, with the parameters placed so and the moments beside them."""
    both = (placed, distributed.optimizer_shardings(tx, aux, placed))
    rows = NamedSharding(mesh, PartitionSpec("data"))
    return (
        jax.jit(init, out_shardings=both),
        jax.jit(step, in_shardings=(both, rows), out_shardings=(both, None)),
    )


parallel = jax.pmap(lambda state, batch: step(state, batch, "data"), "data", devices=devices)
state = distributed.replicate(jax.jit(init)(), devices)
report("pmap", *train(parallel, state, data.reshape(len(data), 8, -1, data.shape[-1])), copies=8)

mesh = Mesh(np.reshape(devices, (2, 4)), ("data", "model"))
rules = {"heads": "model", "out": "model", "vocab": "model"}
create, advance = sharded(mesh, distributed.shardings(aux, mesh, rules))
report("data by model", *train(advance, create(), data))

mesh = Mesh(devices, "data")
create, advance = sharded(mesh, distributed.fsdp(aux, mesh, "data"))
halfway, _ = train(advance, create(), data[:10])
final, loss = train(advance, halfway, data[10:])
report("FSDP", final, loss)

with tempfile.TemporaryDirectory() as folder:
    with ocp.CheckpointManager(pathlib.Path(folder, "run")) as manager:
        text = ocp.args.JsonSave({"json": hka.to_json(aux)})
        manager.save(10, args=ocp.args.Composite(state=ocp.args.StandardSave(halfway), aux=text))
        manager.wait_until_finished()
        target = ocp.args.StandardRestore(create.eval_shape())
        saved = manager.restore(
            10, args=ocp.args.Composite(state=target, aux=ocp.args.JsonRestore())
        )
    hka.assert_compatible(saved.state[0], hka.from_json(saved.aux["json"]))
    resumed, loss = train(advance, saved.state, data[10:])
    report("FSDP, resumed", resumed, loss)

    hka.save(pathlib.Path(folder, "model.safetensors"), resumed[0], aux)
    params, _ = hka.load(pathlib.Path(folder, "model.safetensors"))
    same = jax.tree.all(jax.tree.map(np.array_equal, params, final[0]))
    print(f"Resumed, saved and loaded parameters equal those of the unbroken run: {same}")
