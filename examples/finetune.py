"""Teaches distilgpt2 the manner of a play by Shakespeare, with LoRA under pmap.

Usage: python examples/finetune.py [adapter.safetensors]. It needs the `hub` extra.

The text is the first three acts of As You Like It, which is in the public domain. This copy comes
from the Canterbury Corpus, with its tabs removed.
"""

import pathlib
import sys

import gpt2
import jax
import numpy as np
import optax
from tqdm import tqdm

import haiku_aux as hka
from haiku_aux import distributed

STEPS, CONTEXT, PROMPT = 80, 64, "ROSALIND: Good morrow, gentle"
jax.config.update("jax_num_cpu_devices", 2)
adapter_path = pathlib.Path(sys.argv[1] if len(sys.argv) > 1 else "adapter.safetensors")

text = pathlib.Path(__file__).with_name("as_you_like_it.txt").read_text("utf-8")
tokens = np.array(gpt2.tokenizer.encode(text).ids)
rows = tokens[: len(tokens) // CONTEXT * CONTEXT].reshape(-1, CONTEXT)
training, held_out = rows[:-16], rows[-16:]

params = gpt2.restore().params
tuned = hka.finetune(gpt2.model, gpt2.aux, lora=hka.where(role="weight"), rank=8)
trainable, aux = hka.split(tuned.init(jax.random.key(0), params))
print(f"Training {optax.tree.size(trainable):,} numbers beside {optax.tree.size(params):,} frozen.")
tx = optax.adamw(optax.cosine_decay_schedule(2e-3, STEPS))


@jax.jit
def loss(trainable, params, rows):
    logits = tuned.apply(trainable, params, rows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


def step(state, params, rows):
    trainable, moments = state
    value, grads = jax.lax.pmean(jax.value_and_grad(loss)(trainable, params, rows), "batch")
    updates, moments = tx.update(grads, moments, trainable)
    return (optax.apply_updates(trainable, updates), moments), value


print(f"Held-out loss before: {loss(trainable, params, held_out):.3f}")
step = jax.pmap(step, "batch", donate_argnums=0)
state, frozen = distributed.replicate(((trainable, tx.init(trainable)), params))
batches = np.random.default_rng(0).choice(training, (STEPS, jax.local_device_count(), 2))
with tqdm(batches, unit="step") as progress:
    for count, batch in enumerate(progress, 1):
        state, value = step(state, frozen, batch)
        progress.set_postfix(loss=f"{distributed.unreplicate(value):.3f}")
        if count % 20 == 0:
            trainable = distributed.unreplicate(state[0])
            progress.write(
                f"Held-out loss at step {count}: {loss(trainable, params, held_out):.3f}"
            )

hka.save(adapter_path, distributed.unreplicate(state[0]), aux)
print(f"Saved {adapter_path}, of {adapter_path.stat().st_size / 1e6:.1f} MB.\n")
merged = tuned.merge(hka.restore(adapter_path, tuned.aux).params, params)
print(gpt2.continue_text(merged, PROMPT))
