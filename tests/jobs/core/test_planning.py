"""Planning and placement are pure, so their C tests run without a launcher."""

import subprocess

import pytest
from support import MPICC, ROOT

CORE = ROOT / "csrc/core"
PURE = ["hosts", "placement", "plan", "queue", "refit", "roles", "table"]
MPICC_WITH_FLAGS = [
    MPICC,
    *["-std=c11", "-D_GNU_SOURCE", "-g", "-Wall", "-Wextra", "-Wpedantic", "-Werror"],
    *["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    *[f"-I{ROOT}/csrc/include", f"-I{CORE}"],
]


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planning")
    sources = [CORE / f"pool/{name}.c" for name in PURE]
    subprocess.run([*MPICC_WITH_FLAGS, "-c", *sources], cwd=folder, check=True)
    return list(folder.glob("*.o"))


def build(name, objects):
    program = objects[0].with_name(name)
    sources = [ROOT / f"tests/c/{name}.c", CORE / "base/error.c"]
    subprocess.run([*MPICC_WITH_FLAGS, *sources, *objects, "-o", program], check=True)
    return program


def output_of(*command):
    return subprocess.check_output(command, text=True, timeout=60)


def test_planning_calls_no_mpi(objects):
    used = output_of("nm", "--undefined-only", "--format=just-symbols", *objects).split()
    assert "dpm_set_message" in used
    assert [name for name in used if "mpi" in name.lower() or "dpm_share" in name] == []


def test_examples(objects):
    assert output_of(build("test_planning", objects)) == "passed\n"


def test_properties(objects):
    program = build("test_planning_properties", objects)
    for seed in range(5):
        assert output_of(program, str(seed)) == "passed\n"
