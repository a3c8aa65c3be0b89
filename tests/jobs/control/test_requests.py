"""No request on the control channel ends a job."""

import json
import socket
from pathlib import Path

import dpm
from dpm._base import connections, private_folder
from dpm._supervisor import registry
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import DPM, wait_for

HERE = socket.gethostname()
# The halo allows two members, so no request can start many processes.
SCRIPT = """
    import os, time, dpm

    def fn(world):
        u = world.array("u", 4, halo=2, init=lambda start, stop: range(start, stop))
        for _ in world.steps():
            time.sleep(0.002)
            if world.comm.bcast(os.path.exists("stop")):
                return u.gather()

    if (result := dpm.run(fn, checkpoint="saved", leavers="park")) is not None:
        print(result)
"""

ODD = st.recursive(
    st.sampled_from(
        [None, True, -1, 0, 3, 2**31, 10**30, 1.0, float("nan"), "", "a", "\0", "\ud800"]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
# Every sound name is this host's, so no other is ever tried.
NAMES = st.sampled_from([HERE, "localhost", "127.0.0.1", "", "a,b", "a:2", "\0", "é", "x" * 300])
SOUND = {
    "status": {"with_usage": st.just(False)},
    "resize": {
        "size": st.integers(0, 3),
        "refit": st.integers(0, 2),
        "hosts": st.just({}) | st.dictionaries(NAMES, st.integers(1, 3) | ODD, max_size=2),
    },
    "join": {"launch": st.just(0), "host": st.just(HERE), "pid": st.just(1), "role": st.just("a")},
}


@st.composite
def requests(draw):
    """A sound request, with at most one field left out or made odd."""
    ask = draw(st.sampled_from(["resize", *SOUND]))
    request = {"ask": ask} | draw(st.fixed_dictionaries(SOUND[ask]))
    key, value = draw(st.sampled_from([None, *request])), draw(ODD)
    if key and draw(st.integers(0, 3)):
        request[key] = value if key != "hosts" or not isinstance(value, dict) else [value]
    elif key:
        del request[key]
    return request


def ask(record, request):
    with connections.connect(record.address, request) as connection:
        assert connection.poll(30), f"no answer to {request}"
        return json.loads(connection.recv_bytes())


def pester(record):
    @settings(max_examples=250)
    @given(requests())
    @example({"ask": "resize", "size": 2, "refit": "a"})
    @example({"ask": "resize", "size": 2, "refit": -1})
    @example({"ask": "resize", "size": 0, "refit": 1, "hosts": {HERE: 1}})
    @example({"ask": "join"})
    def send(request):
        assert ask(record, request).keys() in ({"answer"}, {"error"})

    send()
    assert "must be an integer" in ask(record, {"ask": "resize", "size": 1, "refit": "a"})["error"]
    for size in (2, 1):
        assert "answer" in ask(record, {"ask": "resize", "size": size})
        assert ask(record, {"ask": "status"})["answer"]["size"] == size


def test_a_job_answers_any_request_and_goes_on(here):
    job = here.start([*DPM, "run", "-n", 2, here.write(SCRIPT)])
    pester(wait_for(registry.records)[0])
    (here.folder / "stop").touch()
    done = here.finish(job)
    assert (done.stdout, done.stderr) == ("[0. 1. 2. 3.]\n", "")


def test_so_does_a_cluster(here):
    with dpm.Cluster(2) as cluster:
        setup = "u = world.array('u', 4, halo=2, init=lambda start, stop: range(start, stop))"
        cluster.execute(setup, setup=True)
        pester(registry.find("cluster"))
        cluster.execute("assert u.local.tolist() == [0, 1, 2, 3]")


def test_an_entry_that_cannot_be_read_is_passed_over(here):
    address = {"host": HERE, "path": 5, "tcp": None, "key": ""}
    entries = ["[" * 10**6, json.dumps({"pid": 1, "birth": "", "address": address})]
    for number, text in enumerate(entries):
        Path(private_folder.path(), f"{number}.job").write_text(text)
    assert len(here.dpm("ps").splitlines()) == 1
