"""Several hosts, which are network namespaces with different clocks."""

import subprocess
import sys

import dpm
import pytest
from support import ROOT

HOSTS = ROOT / "tests/hosts.sh"


@pytest.fixture
def on_hosts(launcher):
    if subprocess.run([HOSTS, HOSTS, "--ssh", "host1", "true"]).returncode != 0:
        pytest.skip("test hosts need the right to make network, mount and time namespaces")
    return lambda script, **env: launcher.run(
        [HOSTS, sys.executable, launcher.write(script)], n=None, env=env
    )


def test_a_cluster_spans_hosts_and_the_shell_reaches_it_from_another(on_hosts):
    script = f"""
        import os, shlex, subprocess, sys, dpm

        with dpm.Cluster(3, hosts=["host0", "host1", "host2"]) as cluster:
            cluster.execute("u = world.array('u', 6, init=range)", setup=True)
            cluster.execute("print(world.members[world.rank].host)")
            cluster.execute("off = round(world.clock.offset)")
            print(cluster["off"])
            cluster.resize(1)
            words = ["env", "DPM_DIR=" + os.environ["DPM_DIR"], sys.executable, "-m", "dpm"]
            command = shlex.join([*words, "resize", "cluster", "2"])
            ssh = [{str(HOSTS)!r}, "--ssh", "host2"]
            subprocess.run([*ssh, command], stdout=sys.stderr, check=True)
            print([block.tolist() for block in cluster["u.local"]])
    """
    done = on_hosts(script, DPM_LISTEN="host0")
    lines = done.stdout.splitlines()
    assert sorted(lines[:3]) == ["[0] host0", "[1] host1", "[2] host2"]
    assert lines[3:] == ["[0, -1000, -2000]", "[[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]"]
    assert "1 -> 2 members" in done.stderr


def test_other_hosts_need_tcp_to_be_asked_for():
    with pytest.raises(dpm.UsageError, match="DPM_LISTEN"):
        dpm.Cluster(2, hosts=["host1.invalid"])
    with pytest.raises(ValueError, match="a host is a name"):
        dpm.Cluster(2, hosts=["-oProxyCommand=x"])
