import collections
import json
import os
import pathlib
import pickle
import random
import signal
import subprocess
import sys

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import haiku_aux as hka
from tests.models import TOKENS, Block, assert_identical, build, flat, like, transformer

VERSION_1 = pathlib.Path(__file__).parent / "data" / "version_1.safetensors"
VERSION_2 = VERSION_1.with_name("version_2.safetensors")
ATOMS = [
    *(None, True, 0, 1, 10**30, 1.0, -0.0, 0.1, float("nan"), -float("inf"), 1j, b"\xff"),
    *("", "é名前🙂", "\ud800", "NaN", (), [], {}, {1, "a"}, frozenset([(1,)]), {"tuple": [1]}),
    *(np.float32(0.1), np.bool_(True), np.int64(2**40), np.dtype("bfloat16")),
    *(np.arange(6.0).reshape(2, 3).T, np.zeros((0, 2)), np.array(3), np.arange(400)[::2]),
]


def same(a, b):
    assert type(a) is type(b)
    if isinstance(a, dict):
        same(list(a.items()), list(b.items()))
    elif isinstance(a, list | tuple):
        assert len(a) == len(b)
        for pair in zip(a, b):
            same(*pair)
    elif isinstance(a, np.ndarray | np.generic | jax.Array):
        assert_identical(a, b)
    else:
        assert repr(a) == repr(b) if isinstance(a, float) else a == b


def one(value):
    return {"layer": {"w": value}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.safetensors"


@pytest.mark.parametrize("seed", range(10))
def test_random_aux_returns_equal_and_of_the_same_type(path, seed):
    rng = random.Random(seed)
    atoms = [*ATOMS, jnp.ones(2, jnp.bfloat16), jnp.arange(1000), jnp.ones(2, jnp.float8_e5m2)]
    rng.shuffle(atoms)
    nest = lambda v: rng.choice([v, (v,), [v, None], {(1, "k"): v, 2: (v,)}])
    aux = {f"m/~/{i}": {"名/w": nest(nest(atom))} for i, atom in enumerate(atoms)} | {"empty": {}}
    params = {m: {n: jnp.ones(1) for n in bundle} for m, bundle in aux.items()}
    hka.save(path, params, aux)
    same(hka.load(path), (params, aux))
    text = hka.to_json(aux)
    same(hka.from_json(text), aux)
    json.loads(text, parse_constant=pytest.fail)  # Strict JSON has no NaN.


def test_parameters_return_as_they_were(path):
    params = {
        "a/b": {"c": jnp.array([1.5, jnp.nan], jnp.bfloat16), "\ud800": jnp.ones((), bool)},
        "a": {"b/c": np.arange(6.0).reshape(2, 3).T, "z": np.arange(9)[::-2], "s": np.float32(2)},
        "~": {"empty": jnp.zeros((0, 3)), "c": jnp.ones(2, jnp.complex64)},
    }
    hka.save(str(path), params, jax.tree.map(lambda _: 0, params))
    loaded, _ = hka.load(path)
    same(loaded, params)
    path.write_bytes(b"\0" * path.stat().st_size)  # Nothing that was loaded still reads the file.
    same(loaded, params)


def test_a_model_opens_in_any_reader_and_selectors_still_work(path):
    _, params, aux = build(transformer(stacked=True), TOKENS)
    aux = hka.retag(aux, hka.where(name="w"), a=(1, {"b": float("nan")}), flag=True)
    hka.save(path, params, aux)
    assert_identical(safetensors.numpy.load_file(path), flat(params))
    loaded = hka.load(path)[1]
    assert loaded == aux == hka.from_json("\ufeff" + hka.to_json(aux) + "\r\n")
    selector = hka.where(within=Block, module=hk.Linear, flag=True)
    assert sum(flat(hka.mask(loaded, selector)).values()) == 6


@pytest.mark.parametrize(
    "value",
    [
        len,
        object(),
        collections.namedtuple("P", "a")(1),
        [collections.OrderedDict()],
        np.array(["a"]),
        np.ma.ones(2),
        np.ones(2, ">f4"),
    ],
)
def test_what_cannot_return_is_refused_before_anything_is_written(path, value):
    for params, aux in [(one(np.ones(2)), one(value)), (one(value), one(0))]:
        with pytest.raises(TypeError, match="layer/w"):
            hka.save(path, params, aux)
    assert not list(path.parent.iterdir())


def test_other_refusals(path):
    for param in (jax.random.key(0), jnp.ones(2, jnp.float8_e5m2), 1.0):
        with pytest.raises(TypeError, match="layer/w"):
            hka.save(path, one(param), one(0))
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda x: hka.save(path, one(x), one(0)))(1.0)
    with pytest.raises(OSError, match="folder that exists"):
        hka.save(path / "file", one(np.ones(2)), one(0))
    with pytest.raises(ValueError, match="100 MB"):
        hka.save(path, one(np.ones(2)), one("x" * 10**8))
    with jax.enable_x64():
        hka.save(path, one(jnp.ones(2, jnp.float64)), one(0))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        hka.load(path)


@pytest.mark.skipif(sys.platform != "linux", reason="uses resource limits")
@pytest.mark.parametrize(("action", "code"), [("SIG_IGN", 1), ("SIG_DFL", -signal.SIGXFSZ)])
def test_a_save_that_fails_or_is_killed_leaves_the_old_file(path, action, code):
    hka.save(path, one(np.ones(2)), one("old"))
    script = f"""
import resource, signal, sys, numpy, haiku_aux
signal.signal(signal.SIGXFSZ, signal.{action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10000, 10000))
haiku_aux.save(sys.argv[1], {{"m": {{"w": numpy.ones(10000)}}}}, {{"m": {{"w": 0}}}})
"""
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert result.returncode == code
    assert code != 1 or result.stderr.splitlines()[-1].startswith("OSError")
    assert hka.load(path)[1] == one("old")
    assert code != 1 or list(path.parent.iterdir()) == [path]


def test_saving_respects_links_and_permissions(path):
    link, ordinary = path.with_name("latest"), path.with_name("ordinary")
    link.symlink_to(path)
    ordinary.touch()
    hka.save(link, one(np.ones(2)), one(1))
    assert link.is_symlink() and path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    hka.save(link, one(np.ones(2)), one(2))
    assert (os.stat(path).st_mode & 0o777, hka.load(path)[1]) == (0o640, one(2))


def test_bad_files_name_the_cause(path):
    whole = VERSION_1.read_bytes()
    files = [
        *[(whole[:end], "truncated") for end in (0, 4, 100, len(whole) - 1)],
        (pickle.dumps(one(1)), "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (safetensors.numpy.save({"w": np.ones(2)}), "no aux"),
        (whole.replace(b'"version\\":1', b'"version\\":9'), "newer format version 9"),
        (whole.replace(b'"modules', b'"mudoles'), "damaged"),
    ]
    for content, cause in files:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"{path.name}.*{cause}"):
            hka.load(path)
    with pytest.raises(FileNotFoundError):
        hka.load(path.with_name("missing"))
    text = hka.to_json(one(np.ones(1)))
    for bad, cause in [
        (text[:-3], "cut short"),
        ("[]", "not written by"),
        (text.replace("float64", "object"), "damaged"),
    ]:
        with pytest.raises(ValueError, match=cause):
            hka.from_json(bad)


def test_format_version_1_still_opens():
    params, aux = hka.load(VERSION_1)
    assert_identical(params["s/linear"]["w"], jnp.arange(8, dtype=jnp.bfloat16).reshape(2, 2, 2))
    info = aux["s/linear"]["w"]
    assert (info.role, info.stack_shape, info.fan_in_axes) == ("weight", (2,), (1,))
    assert (info.axes, info.tags, info.order, info.stacks) == (
        (None, "in", "out"),
        {"a": (1, True)},
        0,
        (0,),
    )
    assert (info.init, info.source, info.parents[0].name) == (
        pytest.approx(0.5**0.5),
        "rule",
        "s/sequential",
    )
    assert hka.where(module=hk.Linear, within=hk.Sequential)(info)
    same(aux["~"]["all"], ATOMS)


def test_format_version_2_still_opens():
    params, aux = hka.load(VERSION_2)
    assert_identical(params["s/linear"]["w"], jnp.arange(8, dtype=jnp.bfloat16).reshape(2, 2, 2))
    info, rate = aux["s/linear"]["w"]
    assert (info.role, info.fan_in_axes, info.stack_kinds) == ("weight", (1,), ("sequential",))
    assert (info.tags, rate) == ({"a": (1, True)}, 0.5)
    assert ("random_initializer", (0, info.init)) in info.marks
    assert "weight" in aux["~"]["gate"].ruled_out
    same(aux["~"]["all"], ATOMS)
    same(hka.load_state(VERSION_2), {"~": {"count": jnp.int32(3), "table": np.arange(400.0)}})
    with pytest.raises(ValueError, match="holds no state"):
        hka.load_state(VERSION_1)


def test_no_flipped_bit_changes_what_is_loaded(path):
    model = hk.transform(lambda x: hk.Linear(2)(x))
    aux = hka.describe(model, jnp.ones(2))
    hka.save(path, like(aux), aux, state={"m": {"large": np.arange(260, dtype=np.int32)}})
    whole, rng = path.read_bytes(), random.Random(0)
    read = lambda: (*hka.load(path), hka.load_state(path))
    expected, noticed = read(), 0
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            same(read(), expected)
        except ValueError as error:
            assert path.name in str(error)
            noticed += 1
    assert noticed > len(whole) - 8  # The header ends in padding.


def test_a_misspelt_role_is_noticed_without_a_checksum(path):
    path.write_bytes(VERSION_1.read_bytes().replace(b"weight", b"weighu"))
    with pytest.raises(ValueError, match=r"damaged.*weighu"):
        hka.load(path)


def test_what_was_saved_fits_its_aux_after_a_cast(path):
    aux = hka.describe(hk.transform(lambda x: hk.Linear(2)(x)), jnp.ones(2))
    hka.save(path, jax.tree.map(lambda x: x.astype(jnp.bfloat16), like(aux)), aux)
    assert hka.load(path)[1]["linear"]["w"].dtype == jnp.bfloat16
    hka.assert_compatible(*hka.load(path))


def test_assert_compatible():
    _, params, aux = build(lambda x: hk.Linear(2)(x), jnp.ones(3))
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    hka.assert_compatible(half, aux, dtypes=False)
    for bad, message in [
        (half, "linear/w has dtype bfloat16, not float32"),
        (jax.tree.map(jnp.transpose, params), r"linear/w has shape \(2, 3\), not \(3, 2\)"),
        ({}, "Only in aux: linear/w"),
    ]:
        with pytest.raises(ValueError, match=message):
            hka.assert_compatible(bad, aux)
