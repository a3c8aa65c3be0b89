"""Hosts as people write them."""

import socket

import pytest
from dpm import _hosts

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
        "a\N{NO-BREAK SPACE}slots=04\nb.example.org max-slots=2\n",
    ],
)
def test_a_hostfile_is_read(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert _hosts.read_file(tmp_path / "hosts") == TWO


@pytest.mark.parametrize(
    "line",
    ["a slots=x", "a slots=0", "a:-1", "a b", "a 4", "a:2 slots=3", "-oProxy=x", "a;ls", "$(ls)"],
)
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "hosts").write_text(f"# first\ngood\n{line}\n")
    with pytest.raises(ValueError) as caught:
        _hosts.read_file(tmp_path / "hosts")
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


def test_a_list_sums_the_slots_of_a_host():
    assert _hosts.parse(["a:3, b.example.org", "a"]) == TWO
    assert _hosts.parse("localhost:2,localhost") == {socket.gethostname(): 3}
