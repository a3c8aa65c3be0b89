"""Connections by TCP: who can make them, how many, and what may happen to them on their way."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import threading

import pytest
from dpm._base import connections, tunnel
from dpm._base.errors import Error
from hypothesis import given, settings
from hypothesis import strategies as st
from network import PLATE
from support import DPM

HELLO = {"ask": "stop"}


@pytest.fixture(scope="module")
def server():
    """It echoes each message, and notes it. Its address looks like that of another host."""
    heard = queue.SimpleQueue()

    def echo(connection, request):
        with connection, contextlib.suppress(EOFError, OSError):
            while True:
                heard.put(message := connection.recv_bytes())
                connection.send_bytes(message)
        heard.put(None)

    with contextlib.closing(connections.Server(echo, "127.0.0.1")) as made:
        yield made.address._replace(host="elsewhere"), heard
    tunnel.release()


def hear_all(heard):
    return list(iter(lambda: heard.get(timeout=10), None))


@settings(max_examples=20)
@given(st.lists(st.integers(0, 22).map(lambda bits: os.urandom(2**bits - 1)), max_size=4))
def test_messages_arrive_whole(server, messages):
    address, heard = server
    with connections.connect(address, HELLO) as connection:
        for message in messages:
            connection.send_bytes(message)
            assert connection.recv_bytes() == message
    assert hear_all(heard) == messages


def test_another_key_is_refused(server):
    with pytest.raises(Error, match="refused the key"):
        connections.connect(server[0]._replace(key="00" * 32), HELLO)


@contextlib.contextmanager
def man_in_the_middle(address, alter):
    """Give an address that leads there, through ``alter`` on the client's way."""

    def carry(source, target, change):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(change(data))
            target.shutdown(socket.SHUT_WR)

    def accept():
        with listener.accept()[0] as near, socket.create_connection(address.tcp[:2]) as far:
            threading.Thread(target=carry, args=(far, near, bytes), daemon=True).start()
            carry(near, far, alter)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield address._replace(tcp=listener.getsockname())


@pytest.mark.parametrize(
    ("harm", "arrived"),
    [(lambda data: data[:-1] + bytes([data[-1] ^ 1]), 0), (lambda data: data * 2, 1)],
    ids=["changed", "repeated"],
)
def test_what_is_tampered_with_after_the_handshake_never_arrives(server, harm, arrived):
    address, heard = server
    seen, is_open = [], threading.Event()

    def alter(data):
        seen.append(data)
        return harm(data) if is_open.is_set() else data

    with man_in_the_middle(address, alter) as detour, connections.connect(detour, HELLO) as link:
        link.send_bytes(b"first pickle")
        link.recv_bytes()
        is_open.set()
        link.send_bytes(b"second pickle")
        messages = [heard.get(timeout=10) for _ in range(2 + arrived)]
    assert messages == [b"first pickle", *[b"second pickle"] * arrived, None]
    assert b"pickle" not in b"".join(seen)


def test_the_last_words_of_a_process_that_dies_arrive(server, tmp_path):
    address, heard = server
    script = f"""if True:
        import os, sys, json
        from dpm._base import connections
        link = connections.connect(connections.Address(*json.load(sys.stdin)), {HELLO})
        link.send_bytes(b"x" * 100_000)
        os.kill(os.getpid(), 9)
    """
    subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(address), text=True, cwd=tmp_path
    )
    assert hear_all(heard) == [b"x" * 100_000]


def test_a_name_that_its_own_host_takes_for_loopback(network):
    """As on Debian. The other hosts have only that line too."""
    prepare = 'echo 127.0.1.1 host0 >/run/hosts && exec "$@"'
    network.start("sh", "-c", prepare, "sh", *DPM, "run", "--listen", "host0", PLATE, "")
    network.next_world()
    assert "1 -> 2 members" in network.dpm("host1", "resize", "plate", 2)
    network.finish()


CROWD = """
    import os, sys, dpm
    from concurrent.futures import ThreadPoolExecutor
    from dpm._base import connections
    from dpm._base.run_options import RUN_OPTIONS
    from dpm._link import frames, messages

    def greet(pid):
        \"As the lifeline of a process on another host, which has nothing to do.\"
        who = {"ask": "link", "launch": 0, "host": "elsewhere", "pid": pid, "is_launched": False}
        link = connections.connect(address, who)
        link.send_bytes(frames.encode(0, messages.News({"role": "harmless"})))
        return link

    def main(world):
        for step in world.steps(3):
            if step == 1:
                world.grow(1, "host1")  # a handover, for which the supervisor starts a launch
        return world.size

    if os.environ["DPM_LAUNCH"] == "0":
        connections.allow_most_open_files()
        address = connections.Address(*RUN_OPTIONS.terms[0])._replace(host="elsewhere")
        with ThreadPoolExecutor(200) as threads:
            crowd = list(threads.map(greet, range(2000)))
        print("holds", sum(not link.poll() for link in crowd), flush=True)
    if size := dpm.run(main):
        print("size", size)
"""


@pytest.mark.slow
def test_the_supervisor_holds_2000_connections_and_still_launches(network, launcher):
    run = [*DPM, "run", "--recover", "--listen", "host0", launcher.write(CROWD)]
    done = network.run("sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh", *run)
    assert done.stdout.splitlines() == ["holds 2000", "size 2"], done.stderr
