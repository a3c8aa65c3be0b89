"""Tensors as buffers, state and rows: PyTorch's and JAX's, on the host and on other devices."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest
from dpm import _core
from jobs.conftest import network  # noqa: F401
from support import DPM

if not all(map(importlib.util.find_spec, ("torch", "jax"))):
    pytest.skip("needs PyTorch and JAX", allow_module_level=True)

HERE = Path(__file__).parent
CASES = HERE / "tensor_cases.py"


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    torch = Path(importlib.util.find_spec("torch").origin).resolve().parent
    headers = f"-isystem{torch}/include", f"-isystem{torch.parents[3]}/include"
    linked = f"-L{torch}/lib", "-lc10", "-ltorch_cpu"
    library = tmp_path_factory.mktemp("far") / "far_device.so"
    words = ["g++", "-std=c++20", "-shared", "-fPIC", *headers, HERE / "far_device.cpp", *linked]
    subprocess.run([*words, "-o", library], check=True, timeout=300)
    return {"FAR_DEVICE": str(library), "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}


@pytest.mark.parametrize("case", re.findall(r"^def check_(\w+)", CASES.read_text(), re.M))
def test_case(launcher, env, case):
    launcher.python(CASES, f"check_{case}", n=3, env=env)


def test_a_resume_at_another_size(launcher, env):
    launcher.python(CASES, "outlive", "die", n=2, env=env, status=None)
    assert (launcher.folder / "died").exists()
    done = launcher.python(CASES, "outlive", "die", n=3, env=env)
    assert "resuming from" in done.stderr and "right" in done.stdout


def test_a_handover(network, env):  # noqa: F811
    done = network.run(*DPM, "run", "-n", 2, CASES, "hand_over", **env)
    assert "handed over" in done.stderr and "right" in done.stdout


def test_a_cluster(launcher, env):
    launcher.python(CASES, "in_cluster", n=None, env=env)


def test_a_recovery(launcher, env):
    words = [*DPM, "run", "--recover", "-n", 3, CASES, "outlive", "die"]
    done = launcher.run(words, n=None, env=env)
    way = "recovered in place" if _core.has_fault_tolerance() else "launching again"
    assert way in done.stderr and "right" in done.stdout
