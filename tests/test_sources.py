"""Files as people have them, whole and broken."""

import json
import pickle
import zipfile

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import haiku_aux as hka
from tests.models import assert_identical, flat, like

AUX = hka.describe(hk.transform(lambda x: hk.nets.MLP([3, 2])(x)), np.ones(3, np.float32))
# Every float dtype holds these values exactly.
PARAMS = jax.tree.map(lambda x: np.round(4 * np.asarray(x)), like(AUX))
TENSORS = flat(PARAMS)
INDEX = "model.safetensors.index.json"


def restore(source):
    return hka.restore(source, AUX, layout="haiku").params


def write_shards(folder):
    weight_map = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(TENSORS)}
    for shard in set(weight_map.values()):
        own = {name: x for name, x in TENSORS.items() if weight_map[name] == shard}
        safetensors.numpy.save_file(own, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32, np.float64])
def test_one_file_of_each_kind(tmp_path, dtype):
    tensors = {name: x.astype(dtype) for name, x in TENSORS.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "wéights 1.safetensors")
    np.savez(tmp_path / "plain.npz", **tensors)
    doubled = {"//".join(name.rsplit("/", 1)): np.asfortranarray(x) for name, x in tensors.items()}
    np.savez_compressed(tmp_path / "doubled.npz", **doubled)
    for path in tmp_path.iterdir():
        assert_identical(restore(path), PARAMS)


def test_shards_by_their_index_their_folder_or_the_home_folder(tmp_path, monkeypatch):
    write_shards(tmp_path)
    (tmp_path / INDEX).write_text("\ufeff" + (tmp_path / INDEX).read_text() + "\r\n", "utf-8")
    (tmp_path / "pytorch_model.bin").write_bytes(b"not read")
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in (tmp_path / INDEX, str(tmp_path), f"~/{INDEX}"):
        assert_identical(restore(source), PARAMS)


def point_outside(name):
    def change(folder):
        (folder / INDEX).write_text((folder / INDEX).read_text().replace("model-1", name))

    return change


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-5])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda folder: (folder / "model-1.safetensors").unlink(),
            "model-1.safetensors is missing",
        ),
        (cut("model-1.safetensors"), "model-1.safetensors, it is truncated"),
        (cut(INDEX), "index is cut short"),
        (lambda folder: (folder / INDEX).unlink(), "no index of them"),
        (point_outside("../model-1"), "points outside its folder"),
        (point_outside("/tmp/model-1"), "points outside its folder"),
        (
            lambda folder: (folder / "model-0.safetensors").write_text(
                "version https://git-lfs.github.com/spec/v1\n"
            ),
            "Git LFS pointer",
        ),
    ],
)
def test_broken_shards_are_named(tmp_path, damage, cause):
    write_shards(tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=cause):
        restore(tmp_path)


class FailsWhenUnpickled:
    def __reduce__(self):
        return pytest.fail, ("A pickle was opened.",)


def test_a_pickle_is_never_opened(tmp_path):
    payload = pickle.dumps(FailsWhenUnpickled())
    (tmp_path / "params.pkl").write_bytes(payload)
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", payload)
    with pytest.raises(ValueError, match="folder holds only"):
        restore(tmp_path)
    np.savez(tmp_path / "objects.npz", params=np.array([FailsWhenUnpickled()]))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"safetensors\.torch\.save_file"):
            restore(path)


def test_a_cut_npz_and_a_missing_file(tmp_path):
    np.savez(tmp_path / "model.npz", **TENSORS)
    cut("model.npz")(tmp_path)
    with pytest.raises(ValueError, match="truncated"):
        restore(tmp_path / "model.npz")
    with pytest.raises(FileNotFoundError):
        restore(tmp_path / "missing.safetensors")
