"""Hosts as people write them."""

import os
import socket

import dpm
import pytest
from dpm._base import host_lists
from dpm._supervisor import schedulers
from support import DPM

TWO = {"a": 4, "b.example.org": 1}


@pytest.mark.parametrize(
    "text",
    [
        "a slots=4\nb.example.org\n",
        "a:4\nb.example.org",
        "a\na\nb.example.org\nA\na\n",
        "# mine\n\n  a\tslots = 3 max_slots=8 # big\nb.example.org:1\n\na\n",
        "\ufeffa slots=4\r\nb.example.org slots=1\r\n",
        "a count=4\rb.example.org cpu=1\r",
        "a\N{NO-BREAK SPACE}slots=04\nb.example.org max-slots=1\n",
        "a max_slots=4\nb.example.org max_slots=9 slots=1\n",
        "ann@a slots=3\nann.b-c@b.example.org:1\na.example.org",
    ],
)
def test_a_hostfile_is_read(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert host_lists.read_file(tmp_path / "hosts") == TWO


@pytest.mark.parametrize(
    "line",
    [
        "a slots=x",
        "a slots=0",
        "a:-1",
        "a b",
        "a 4",
        "4",
        "4 slots=2",
        "a:2 slots=3",
        "-oProxy=x",
        "a;ls",
        "$(ls)",
        "a@b@c",
        "@a",
        "-l@a",
    ],
)
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "hosts").write_text(f"# first\ngood\n{line}\n")
    with pytest.raises(ValueError) as caught:
        host_lists.read_file(tmp_path / "hosts")
    assert f"hosts, line 3: cannot read {line!r}" in str(caught.value)


def test_the_command_names_what_is_wrong_with_its_hosts(launcher):
    script = launcher.write("")
    (launcher.folder / "wide").write_text("a\n", "utf-16")
    launcher.write("# none\n", "empty")
    for words, cause in [
        (["--hostfile", "missing"], "cannot read the hostfile missing: No such file"),
        (["--hostfile", "wide"], "not UTF-8"),
        (["--hostfile", "empty"], "names no host"),
        (["--hosts", "a,,b"], "a host is a name"),
        (["--hosts", "a`id`"], "a host is a name"),
    ]:
        assert cause in launcher.dpm("run", *words, script, status=1)
    assert "needs a size" in launcher.dpm("resize", "job", status=1)


def test_slots_add_up_to_no_more_than_can_be_passed_on():
    hosts = host_lists.read_bytes(b"a:999999\na:2", "the hostfile")
    assert hosts == host_lists.parse(host_lists.spell(hosts)) == {"a": 999_999}


def test_a_list_sums_the_slots_of_a_host():
    assert host_lists.parse(["a:3, b.example.org", "a"]) == TWO
    assert host_lists.parse("localhost:2,localhost") == {socket.gethostname(): 3}


@pytest.mark.parametrize(
    "name",
    ["127.0.0.1", "127.0.1.1", "127.1", "::1", "[::1]", "LOCALHOST.localdomain", "ip6-localhost"],
)
def test_loopback_is_this_host(tmp_path, name):
    (tmp_path / "hosts").write_text(f"{name} slots=2\nann@{name}:3\n")
    assert host_lists.read_file(tmp_path / "hosts") == {socket.gethostname(): 5}
    assert not host_lists.far(host_lists.parse(name))
    assert host_lists.far(host_lists.parse("128.0.0.1,127.example.org,localhost.example.org")) == [
        *["128.0.0.1", "127.example.org", "localhost.example.org"]
    ]


def test_what_differs_from_open_mpi_is_said_once(tmp_path, capsys, monkeypatch):
    def said(text):
        (tmp_path / "hosts").write_text(text)
        host_lists.read_file(tmp_path / "hosts")
        return capsys.readouterr().err.splitlines()

    monkeypatch.setenv("LOGNAME", "me")
    assert said("a\na\nb:1\nc max_slots=1\nme@d:2\nann@localhost:2") == []
    [line] = said("a:2\nb\nc\nd")
    assert "no number for b and 2 more" in line and "`b slots=N`" in line
    [line] = said("ann@a:2\nann@b:2")
    assert "ann@a is not passed on" in line and "`User ann`" in line


@pytest.mark.parametrize("form", ["node{}.example.org", "node.rack{}"])
def test_a_long_hostfile_is_read_within_the_deadline(tmp_path, form):
    """Comparing each name with every other would take an hour."""
    names = [form.format(n) for n in range(100_000)]
    (tmp_path / "hosts").write_text(":2\n".join(names) + ":2")
    hosts = host_lists.read_file(tmp_path / "hosts")
    assert hosts == dict.fromkeys(names, 2)
    assert host_lists.not_among(hosts, [name.upper() for name in names[1:]]) == names[:1]


def test_the_core_reads_a_long_list_and_knows_this_host_by_any_name(launcher):
    """The other hosts are only listed: nothing is started on them, and no name is looked up."""
    source = """
        import os, socket, dpm

        names = [f"node.rack{n}" for n in range(200_000)]
        os.environ["DPM_HOSTS"] = ",".join(["127.0.0.1:2", "a.x", *names, "LocalHost", "A", "a.y"])

        def fn(world):
            for step in world.steps(2):
                if step == 0:
                    world.drain([name.upper() for name in names])
            return [host for host in world._entry.job.hosts() if host[1]]

        print(dpm.run(fn) == [(socket.gethostname(), 3), ("a.x", 2), ("a.y", 1)])
    """
    assert launcher.python(source, n=1).stdout == "True\n"


ALLOCATIONS = {
    "PBS_NODEFILE": "a\na\nb.example.org\n\na\na\n",
    "LSB_DJOB_HOSTFILE": "a\na\na\na\nb.example.org\n",
    "PE_HOSTFILE": "a 3 all.q@a UNDEFINED\nb.example.org 1 all.q@b 0,0:0,1\na 1 big.q@a <NULL>\n",
    "LSB_MCPU_HOSTS": "a 1 b.example.org 1 a 3 ",
    "LSB_HOSTS": "a a a a b.example.org",
}


@pytest.mark.parametrize("variable", ALLOCATIONS)
def test_a_schedulers_allocation_is_read_and_forgotten(tmp_path, monkeypatch, variable):
    def allocate(text):
        (tmp_path / "list").write_text(text)
        os.environ[variable] = str(tmp_path / "list") if "FILE" in variable else text

    monkeypatch.setattr(os, "environ", {"KEPT": "1"})
    allocate(ALLOCATIONS[variable])
    assert list(schedulers.allocated().items()) == list(TWO.items())
    for text in ("a;ls", " "):
        allocate(text)
        with pytest.raises(dpm.Error, match=f"allocation from {variable}=.*name the hosts"):
            schedulers.allocated()
    schedulers.forget_allocation()
    assert schedulers.allocated() == {} and os.environ == {"KEPT": "1"}


def test_dpm_run_takes_its_size_from_an_allocation(launcher):
    nodes = launcher.write(f"{socket.gethostname()}\n" * 2, "nodes")
    script = launcher.write("import dpm; dpm.run(lambda world: world.rank or print(world.size))")
    done = launcher.run([*DPM, "run", script], n=None, env={"PBS_NODEFILE": str(nodes)})
    assert done.stdout == "2\n"


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n[01-03]", "n01:1,n02:1,n03:1"),
        ("a:2,n[8-10, 12]:4,b", "a:2,n8:4,n9:4,n10:4,n12:4,b:1"),
        ("r[1-2]n[0,1].org", "r1n0.org:1,r1n1.org:1,r2n0.org:1,r2n1.org:1"),
    ],
)
def test_slurms_ranges_are_read(text, hosts):
    assert host_lists.spell(host_lists.parse(text)) == hosts


def test_a_hostfile_can_have_ranges():
    assert host_lists.read_bytes(b"n[09-10] slots=2\r\n", "it") == {"n09": 2, "n10": 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n[4-1]", "must go upwards"),
        ("n[1-999999999]", "more than 100,000 hosts"),
        ("n[1-400]x[1-400]", "more than 100,000 hosts"),
        ("n[1-", "a range as in node"),
        ("a:1,024", "Write slots without a comma"),
    ],
)
def test_a_bad_range_is_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        host_lists.parse(text)


def test_a_number_is_a_host_where_slurm_names_a_node_so(monkeypatch):
    monkeypatch.setitem(host_lists.hosts_of_nodes, "4", "a")
    assert host_lists.parse("4:2") == host_lists.read_bytes(b"4:2", "the hostfile") == {"a": 2}
