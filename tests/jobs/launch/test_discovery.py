"""The command of `dpm run --discover`. The hosts that it prints are only listed here."""

import contextlib
import signal
import sys

import pytest
from dpm._supervisor import discovery
from dpm._supervisor.discovery import Discovery
from support import all_gone, wait_for


@pytest.fixture
def script(here, monkeypatch):
    """Gives a function that replaces the text of ./hosts, and can wait until that has run twice."""
    monkeypatch.setattr(discovery, "_REST_SECONDS", 0.01)

    def write(text, wait=False):
        runs = here.write("", f"runs-{len(list(here.folder.glob('runs-*')))}")
        here.write(f"#!/bin/sh\necho >> {runs.name}\n{text}\n", "new").chmod(0o755)
        (here.folder / "new").replace(here.folder / "hosts")
        wait_for(lambda: not wait or len(runs.read_text()) > 2)

    return write


def test_hosts_follow_the_command_and_remarks_come_once(script, capsys):
    script(r'printf "# $1\r\na slots=2\r\nb\r\n"')
    with contextlib.closing(Discovery("./hosts 'one; argument'")) as source:
        assert source.hosts() == {"a": 2, "b": 1}
        script("echo b; echo c:4; sleep 1000 & setsid sleep 1000 &", wait=True)
        assert source.hosts() == {"b": 1, "c": 4}
    [line] = capsys.readouterr().err.splitlines()
    assert "gives no number for b" in line


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no host"),
        ("echo b:2; echo no such partition", "line 2: cannot read 'no such partition'"),
        (r"printf 'b\377'", "is not UTF-8"),
        ("echo b:2; echo down $$ >&2; exit 3", "ended with status 3: down"),
        ("echo b:2; sleep 1000", "did not end within 0.5 s"),
        ("yes b", "printed over 1 MiB"),
    ],
)
def test_a_bad_run_changes_nothing_and_is_said_once(script, capsys, monkeypatch, text, cause):
    script("echo a:2")
    monkeypatch.setattr(discovery, "_MOST_BYTES", 2**20)
    with contextlib.closing(Discovery("./hosts")) as source:
        if "sleep" in text:
            monkeypatch.setattr(discovery, "_LIMIT_SECONDS", 0.5)
        script(text, wait=True)
        assert source.hosts() == {"a": 2}
        script("echo c:1")
        wait_for(lambda: source.hosts() == {"c": 1})
    [line] = capsys.readouterr().err.splitlines()
    assert "keeps its hosts" in line and cause in line


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (" ", "needs a command"),
        ("cat 'list", "no closing quotation"),
        ("cat list | sort", "without a shell"),
        ("./missing", "there is no program './missing'"),
        ("list", "If it is a hostfile, write 'cat list'"),
        ("hosts", "write ./hosts"),
        ("./hosts", "gives no hosts: the output of `./hosts` names no host"),
        ("cat missing", "status 1: cat: missing: No such file"),
    ],
)
def test_a_command_that_gives_no_hosts_at_first_is_an_error(here, script, command, cause):
    script("")
    here.write("a\n", "list")
    with pytest.raises(ValueError) as caught:
        Discovery(command)
    assert cause in str(caught.value)


def test_a_hanging_command_ends_with_a_killed_supervisor(here, script):
    script("touch hangs; sleep 1000")
    source = "from dpm._supervisor.discovery import Discovery; Discovery('./hosts')"
    supervisor = here.start([sys.executable, here.write(source)])
    wait_for((here.folder / "hangs").exists)
    supervisor.send_signal(signal.SIGKILL)
    supervisor.communicate()
    assert all_gone(here.processes())
