"""The flags for policies, as people type them."""

import argparse
import json

import pytest
from dpm._policies import descriptions, flags
from simulated_job import SimulatedJob, amdahl


def read(*words):
    parser = argparse.ArgumentParser()
    flags.add_to(parser)
    return json.loads(json.dumps(flags.read(parser.parse_args(words))))


@pytest.mark.parametrize("text", ["0.7", ".7", "0,7", "70%", "70 %", "70", " 0.70 "])
def test_an_efficiency_is_read(text):
    assert read("--efficiency", text)["efficiency"] == 0.7


@pytest.mark.parametrize(
    "text", ["1.5h", "90m", "90 min", "5400s", "1h30m", "1H 30M", "1 hour, 30 minutes", "0-1:30:00"]
)
def test_a_deadline_is_read(text):
    assert read("--deadline", text)["deadline"] == 5400


@pytest.mark.parametrize("text", ["1-12", "1-12:00", "1-12:0:0", "36:00:00"])
def test_slurms_times_are_read(text):
    assert read("--deadline", text)["deadline"] == 36 * 3600


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        *[(text, [2, 3, 4]) for text in ("2-4", "2 - 4", "2..4", "2\N{EN DASH}4", "2 to 4")],
        *[(text, [2, 4, 8]) for text in ("2,4,8", "8, 4, 2,", "[2, 4, 8]", "2 4 8", "2-4:2,8")],
        ("32,64,128,256", [32, 64, 128, 256]),
        ("1, 536", [1, 536]),
    ],
)
def test_sizes_are_read(text, sizes):
    assert descriptions.make_policy(read("--deadline", "1h", "--sizes", text))._sizes == sizes


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        *[("--efficiency", text, "such as 0.7") for text in ("0", "1.5", "7", "101%", "nan", "")],
        *[("--deadline", text, "such as 90s") for text in ("0s", "0", "2 weeks", "1h30", "soon")],
        ("--sizes", "1-1,024", "write 1024 for one size, or '1, 24' for two"),
        *[("--sizes", text, "two ways") for text in ("512,1,536", "1-16,384", "8-10,000")],
        ("--deadline", "90", "needs a unit: 90s, 90m or 90h"),
        ("--deadline", "1:30", "write 1h30m or 1m30s"),
        *[("--sizes", text, "such as 2-64") for text in ("", "2-", "a", "1.5", "2:64")],
        *[("--sizes", text, "must go upwards") for text in ("0-4", "8-2", "1-9999999", "1-4:0")],
    ],
)
def test_a_bad_value_is_named(capsys, flag, text, cause):
    with pytest.raises(SystemExit):
        read(flag, text)
    assert cause in capsys.readouterr().err


def test_sizes_need_a_policy():
    assert read() is None
    with pytest.raises(ValueError, match="--sizes needs --efficiency or --deadline"):
        read("--sizes", "2-4")


def test_without_sizes_a_job_keeps_within_its_slots():
    job = SimulatedJob(descriptions.make_policy(read("--efficiency", "0.7")), 6).loop(
        500, amdahl(1, 0)
    )
    assert job.sizes == [1, 6]


def test_the_deadline_counts_from_the_start_of_the_command():
    described = read("--deadline", "1h", "--sizes", "1-2")
    for spent, size in (0, 1), (3590, 2):
        policy = descriptions.make_policy(described | {"since": described["since"] - spent})
        assert SimulatedJob(policy, 1).loop(100, amdahl(1, 0)).size == size
