"""fuzz.py READER SECONDS: feed one of dpm's own readers with inputs that coverage guides.

A reader must return a value that its callers can use, or raise its one kind of error.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris
import manifests

with atheris.instrument_imports(include=["dpm"]):
    from dpm._base import host_lists, request_forms
    from dpm._checkpoint import facts, loading
    from dpm._data.store import Store

TESTS = Path(__file__).parent
ODD = [None, True, -1, 0, 1, 2, 2**31, 2**63, 10**400, 0.5, float("nan"), "", "\ud800", [], {}]


def spoil(value, source):
    """Replace, remove or repeat a part of a JSON value, as the source chooses."""
    keys = list(value) if isinstance(value, dict) else []
    keys = list(range(len(value))) if isinstance(value, list) else keys
    if not keys or source.ConsumeIntInRange(0, 7) == 7:
        others = source.ConsumeUnicodeNoSurrogates(source.ConsumeIntInRange(0, 12)), [value]
        return source.PickValueInList([*ODD, *others, source.ConsumeIntInRange(-2, 200)])
    key, changed, way = source.PickValueInList(keys), value.copy(), source.ConsumeIntInRange(0, 7)
    if way == 7:
        del changed[key]
    elif way == 6 and isinstance(value, list):
        changed.append(value[key])
    elif way == 6:
        changed[source.ConsumeUnicodeNoSurrogates(12)] = changed.pop(key)
    else:
        changed[key] = spoil(value[key], source)
    return changed


def spoil_one_of(sound, data):
    source = atheris.FuzzedDataProvider(data)
    value = source.PickValueInList(sound)
    for _ in range(source.ConsumeIntInRange(1, 3)):
        value = spoil(value, source)
    return value


def hostfile(data):
    try:
        hosts = host_lists.read_bytes(data, "the input", remark=lambda text: None)
    except ValueError as error:
        assert type(error) is ValueError and "the input" in str(error)
        return
    assert all(host_lists.NAME.fullmatch(name) and slots > 0 for name, slots in hosts.items())
    assert host_lists.parse(host_lists.spell(hosts)) == hosts


SAMPLES = sorted(TESTS.glob("checkpoint-v*/dpm-*"))
MANIFESTS = [manifests.read(folder) for folder in SAMPLES]


def manifest(data):
    """Python's part. The checksum is made to fit, or nothing else would be reached."""
    index = data[0] % len(SAMPLES) if data else 0
    is_old = MANIFESTS[index]["version"] < 3
    if isinstance(value := spoil_one_of([MANIFESTS[index]], data[1:]), dict):
        error, text = loading.review(str(SAMPLES[index]), is_old, manifests.spell(value, is_old))
        if not error:
            facts.adopt(Store(), json.loads(text), [])


PROCESS = {"launch": 0, "host": "a", "pid": 1}
REQUESTS = [
    {"ask": "status", "with_usage": True},
    {"ask": "resize", "size": 2, "refit": 1, "hosts": {"a": 2, "b.example.org": 1}},
    {"ask": "join", "role": "messages", **PROCESS},
    {"ask": "relay", "launch": 0, "host": "a", "path": "b", "key": "00"},
    {"ask": "work", "worker": 3},
    {"is_launched": True, **PROCESS},
]


def request(data):
    value = spoil_one_of(REQUESTS, data)
    if not isinstance(value, dict):
        return
    if problem := request_forms.find_problem(value):
        assert len(json.dumps(problem)) < 2000
        return
    with contextlib.suppress(ValueError):
        size, _, hosts = request_forms.read_resize(value)
        assert (size > 0 or hosts) and all(slots > 0 for slots in hosts.values())


if __name__ == "__main__":
    reader, seconds = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus")
        corpus.mkdir()
        (corpus / "hosts").write_text("a slots=4 max_slots=8 # c\r\nu@b.example.org:2\n[::1]:999\n")
        flags = [f"-max_total_time={seconds}", "-timeout=5", "-verbosity=0", "-print_final_stats=1"]
        atheris.Setup([sys.argv[0], *flags, str(corpus)], globals()[reader])
        atheris.Fuzz()
