"""The examples do what they say. Those that download a model are left to `make finetune`."""

import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parent.parent
ORBAX_WARNING = "ignore:jax.sharding.SingleDeviceSharding is deprecated"


def python(*args):
    return subprocess.check_output([sys.executable, "-W", "error", *args], cwd=ROOT, text=True)


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


def test_importing_loads_no_extra():
    # Haiku itself loads Flax, where that is installed.
    script = "import sys, haiku; m = {*sys.modules}; import haiku_aux; print(*{*sys.modules} - m)"
    loaded = set(python("-c", script).split())
    assert "safetensors" in loaded
    assert not {"matplotlib", "orbax", "sklearn", "flax", "huggingface_hub"} & loaded


@pytest.mark.exhaustive
def test_digits():
    output = python("examples/digits.py")
    assert numbers(r"accuracy ([\d.]+)%", output)[-1] >= 95
    assert re.search(r"head/w +weight.*True", output) and re.search(r"head/b +bias.*False", output)


@pytest.mark.exhaustive
def test_tracker():
    output = python("examples/tracker.py")
    assert numbers(r"(\d+) steps", output) == [100] * 4
    assert re.search(r"(?m)^stack/linear/w .*  [\d.]+ [\d.]+ [\d.]+$", output)


@pytest.mark.exhaustive
def test_parallel():
    output = python("-W", ORBAX_WARNING, "examples/parallel.py")
    losses = numbers(r"loss ([\d.]+)", output)
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-3)
    repeated, divided, _ = numbers(r"holds ([\d.]+) MB", output)
    assert divided < 0.3 * repeated


@pytest.mark.exhaustive
def test_sharded():
    losses = numbers(r"loss ([\d.]+)", python("examples/sharded.py"))
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-3)


@pytest.mark.exhaustive
def test_mup_sweep(tmp_path):
    output = python("examples/mup_sweep.py", tmp_path / "sweep.png")
    plain, mup = (numbers(rf"{name} .* 2\^(-\d+)", output) for name in ("plain", "muP"))
    assert len(mup) == 3 and max(mup) - min(mup) <= 1 < plain[0] - plain[-1]
    assert (tmp_path / "sweep.png").stat().st_size
