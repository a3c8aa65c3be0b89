"""The policies' decisions, on simulated step times."""

import itertools
import math
import random
import time

import dpm
import pytest
from simulated_job import SimulatedJob, amdahl, changing

MANY = range(2, 65)


def efficiency(model, size, smallest=2, step=0):
    return smallest * model(smallest, step) / (size * model(size, step))


def turns(sizes):
    moves = [after - before for before, after in itertools.pairwise(sizes)]
    return sum(first * second < 0 for first, second in itertools.pairwise(moves))


def draw(seed):
    """Return a job that scales to somewhere between 4 and 64, its first size, and its troubles."""
    dice = random.Random(seed)
    troubles = {
        "seed": seed,
        "noise": dice.choice([0.02, 0.1, 0.2]),
        "spikes": dice.choice([0, 0.005]),
        "wait": dice.choice([0, 1, 3]),
        "pause": dice.choice([0.01, 0.3]),
    }
    return amdahl(1, 10 ** dice.uniform(-2.1, -1)), dice.choice(MANY), troubles


@pytest.mark.parametrize("seed", range(6))
def test_efficiency_settles_near_its_aim_after_few_trials(seed):
    model, size, troubles = draw(seed)
    job = SimulatedJob(dpm.Efficiency(0.7, MANY), size, **troubles).loop(6000, model)
    assert 0.62 < efficiency(model, job.size) < 0.8
    assert len(job.changes) <= 7 and job.changes[-1][1] < 3000


@pytest.mark.parametrize(
    ("model", "sizes", "answer"),
    [
        (amdahl(1, 0), MANY, 64),
        (amdahl(0, 0.1), MANY, 2),
        (amdahl(1, 0.1), range(1, 9), 5),
        (amdahl(1, 0.02), [1, 16, 32, 64], 16),
        (lambda size, step: 1 / size if size <= 16 else 1, [1, 2, 4, 8, 16, 32, 64], 16),
        (lambda size, step: 1 / size if size <= 6 else 1, range(1, 17), 6),
    ],
)
def test_efficiency_finds_the_exact_size_among_few(model, sizes, answer):
    assert SimulatedJob(dpm.Efficiency(0.7, sizes), 3).loop(1000, model).size == answer


@pytest.mark.parametrize("wait", [0, 20])
@pytest.mark.parametrize("factor", [0.1, 3])
def test_efficiency_follows_the_work(factor, wait):
    model = changing(3000, amdahl(1, 0.03), amdahl(factor, 0.03))
    job = SimulatedJob(dpm.Efficiency(0.7, MANY), 2, noise=0.1, wait=wait).loop(9000, model)
    assert 0.64 < efficiency(model, job.size, step=3000) < 0.8


def test_efficiency_follows_work_that_grows_slowly():
    def model(size, step):
        return 0.2 * 10 ** (step / 5000) / size + 0.03

    job = SimulatedJob(dpm.Efficiency(0.7, MANY), 2, noise=0.05).loop(5000, model)
    assert 0.65 < efficiency(model, job.size, step=5000) < 0.85
    assert len(job.changes) < 25


def test_efficiency_notices_longer_steps_that_no_longer_scale():
    model = changing(500, amdahl(0.4, 0), amdahl(0, 0.4))
    job = SimulatedJob(dpm.Efficiency(0.7, range(1, 5)), 1).loop(1000, model)
    assert job.sizes[0] == 4 and job.size == 1


def test_efficiency_is_not_fooled_by_work_that_falls_at_a_resize():
    job = SimulatedJob(dpm.Efficiency(0.7, [1, 4]), 1)
    job.loop(5000, lambda size, step: 0.1 if job.changes else 1)
    assert job.sizes[0] == 4 and job.size == 1


def test_efficiency_stops_chasing_work_that_comes_and_goes():
    def model(size, step):
        return (1 if step // 100 % 2 else 0.1) / size + 0.03

    job = SimulatedJob(dpm.Efficiency(0.7, MANY), 2, noise=0.05, pause=0.5).loop(10_000, model)
    assert len(job.changes) < 30  # the work changes 100 times


def test_efficiency_keeps_nodes_that_took_an_hour_to_come():
    model = changing(9000, amdahl(4, 0.2), amdahl(12, 0.2))
    job = SimulatedJob(dpm.Efficiency(0.7, [2, 8, 16]), 2, wait=3600).loop(17_000, model)
    assert job.sizes == [8, 16]


@pytest.mark.parametrize("first_size", [1, 3])
@pytest.mark.parametrize("seed", range(2))
def test_a_job_whose_work_falls_to_a_tenth_gives_its_nodes_back(first_size, seed):
    def model(size, step):
        return (0.3 if step < 308 else 0.03) / size + 0.03 * (size > 1)

    troubles = {"noise": 0.05, "pause": 0.1, "wait": 3, "seed": seed}
    job = SimulatedJob(dpm.Efficiency(0.7, [1, 2, 3]), first_size, **troubles).loop(1308, model)
    largest = sum(model(3, step) for step in range(1308))
    assert job.sizes[-2:] == [3, 1]
    late_return = 2 * 3  # two nodes go back one handover after the shrink
    assert job.node_seconds + late_return < 0.7 * 3 * largest and job.now < largest


@pytest.mark.parametrize("policy", [dpm.Efficiency(0.7, range(1, 9)), dpm.Deadline(1, range(1, 9))])
def test_no_resize_is_made_that_costs_more_than_it_gains(policy):
    def sizes(pause):
        job = SimulatedJob(policy, 1, pause=pause)
        return job.loop(150, amdahl(1, 0)).sizes

    assert sizes(pause=0.01) == [4, 8] and sizes(pause=60) == [4]


def test_a_short_job_is_not_shrunk_to_be_measured():
    assert SimulatedJob(dpm.Efficiency(0.7, MANY), 64).loop(200, amdahl(6.4, 0)).sizes == []


@pytest.mark.parametrize("policy", [dpm.Efficiency(0.7, MANY), dpm.Deadline(10, MANY)])
class TestLimits:
    def test_the_arrays_limit_is_kept(self, policy):
        job = SimulatedJob(policy, 2, size_limit=11).loop(1000, amdahl(1, 0))
        assert job.size == max(job.requests) == 11

    def test_refusals_lead_to_the_largest_size_that_is_granted(self, policy):
        job = SimulatedJob(policy, 2, most=13, refuses=True).loop(4000, amdahl(1, 0))
        assert job.size == 13 and job.sizes == sorted(job.sizes) and len(job.requests) < 25

    def test_a_growth_that_never_comes_gives_way_to_a_smaller_one(self, policy):
        job = SimulatedJob(policy, 2, most=5).loop(3000, amdahl(1, 0))
        assert job.sizes == [5] and job.changes[0][0] > 300 and len(job.requests) < 5

    def test_someone_elses_size_stands_for_a_minute(self, policy, capsys):
        job = SimulatedJob(policy, 2, overrides={500: 5}).loop(2000, amdahl(1, 0))
        forced = job.sizes.index(5)
        assert 60 < job.changes[forced + 1][0] - job.changes[forced][0] < 65 and job.size > 60
        assert capsys.readouterr().err.count("did not ask for size 5") == 1

    def test_the_growth_to_the_starting_size_is_not_taken_for_someone_elses(self, policy):
        job = SimulatedJob(policy, 2, overrides={1: 3}).loop(200, amdahl(1, 0))
        assert job.sizes[0] == 3 and job.changes[1][0] < 5

    def test_a_part_of_a_growth_is_not_taken_for_someone_elses(self, policy, capsys):
        job = SimulatedJob(policy, 2, wait=20, overrides={20: 3}).loop(3000, amdahl(1, 0))
        assert job.sizes[0] == 3 and job.changes[1][0] < 40 and job.size > 60
        assert "did not ask" not in capsys.readouterr().err

    def test_one_policy_serves_two_runs_alike(self, policy):
        first, second = (SimulatedJob(policy, 2).loop(500, amdahl(1, 0.01)) for _ in range(2))
        assert first.changes == second.changes != []


def test_a_growth_that_is_no_longer_wanted_is_withdrawn():
    job = SimulatedJob(dpm.Deadline(400, MANY), 2, wait=1000)
    job.loop(2000, changing(100, amdahl(1, 0), amdahl(0.1, 0)))
    assert job.requests[0] > 2 and job.requests[-1] == 2 and not job.is_seeking()


def test_each_long_loop_gets_its_own_size():
    job = SimulatedJob(dpm.Efficiency(0.7, range(1, 5)), 1)
    assert job.loop(500, amdahl(0.4, 0), "scales").size == 4
    assert job.loop(500, amdahl(0, 0.1), "is as fast there, but serial").size == 1


def test_short_loops_are_measured_together():
    job = SimulatedJob(dpm.Efficiency(0.7, range(1, 5)), 1)
    for epoch in range(200):
        job.loop(10, amdahl(0.04, 0), f"epoch {epoch}")
    assert job.sizes == [4]


def test_an_endless_loop_has_an_efficiency_but_no_deadline(capsys):
    def sizes(policy):
        return SimulatedJob(policy, 2).loop(500, amdahl(1, 0), is_endless=True).sizes

    assert sizes(dpm.Efficiency(0.7, MANY)) == [8, 32, 64]
    assert sizes(dpm.Deadline(1, MANY)) == []
    assert capsys.readouterr().err.count("an endless loop cannot meet a deadline") == 1


@pytest.mark.parametrize("seed", range(6))
def test_a_deadline_is_met_at_little_more_than_the_least_cost(seed):
    model, size, troubles = draw(seed)
    enough = random.Random(seed).randint(3, 12)
    seconds = 3000 * model(enough, 0) * (1 + 9 * troubles["spikes"])
    job = SimulatedJob(dpm.Deadline(1.1 * seconds, MANY), size, **troubles).loop(3000, model)
    assert job.now < 1.1 * seconds and job.node_seconds < 1.2 * enough * seconds
    assert turns(job.sizes) <= 2 and len(job.changes) <= 10


@pytest.mark.parametrize("factor", [0.2, 3])
def test_a_deadline_follows_the_work(factor):
    model = changing(2000, amdahl(1, 0.005), amdahl(factor, 0.005))
    job = SimulatedJob(dpm.Deadline(500, MANY), 2, noise=0.1, wait=3).loop(4000, model)
    before = [size for _, step, size in job.changes if step <= 2000][-1]
    assert 400 < job.now < 500
    assert job.size > 2 * before if factor > 1 else job.size < before / 2


def test_a_deadline_counts_steps_that_are_slow_now_and_then():
    def model(size, step):
        return 1 / size + 4 * (step % 200 == 199)

    job = SimulatedJob(dpm.Deadline(1000, MANY), 2, noise=0.02).loop(8000, model)
    assert 850 < job.now < 1005 and turns(job.sizes) <= 6


def test_a_deadline_that_cannot_be_met_gives_the_fastest_size(capsys):
    def model(size, step):
        return 1 / size + 0.01 * size

    job = SimulatedJob(dpm.Deadline(60, MANY), 2, noise=0.05).loop(2000, model)
    assert model(job.size, 0) < 1.1 * model(10, 0) and len(job.changes) <= 5
    said = capsys.readouterr().err
    assert "No size within reach is in time" in said and said.count("\n") <= 6


def test_each_choice_is_explained_once(capsys):
    SimulatedJob(dpm.Efficiency(0.7, [1, 2, 4]), 4).loop(1000, amdahl(0.4, 0.1))
    assert capsys.readouterr().err.splitlines() == [
        "dpm: trying size 1, against which efficiency is measured",
        "dpm: trying size 2: size 1 takes 500 ms a step",
        "dpm: keeping to size 2 for an efficiency of 70%: it is 100% at 1, 83% at 2, 62% at 4",
    ]


def test_a_function_sees_the_progress():
    seen = []

    class Policy:
        def __call__(self, progress):
            seen.append(progress)
            return 4 if progress.step >= 50 else None

        def __reduce__(self):
            return dpm.Efficiency, (1, [4])

    job = SimulatedJob(Policy(), 2).loop(100, amdahl(0.5, 0))
    last = seen[-1]
    assert (last.size, last.step, last.steps, last.seconds) == (2, 50, 100, 12.5)
    assert all(progress.step_seconds == {2: 0.25} for progress in seen)
    assert job.requests == [4]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda: 1 / 0, r"raised ZeroDivisionError: division by zero \(.*test_simulated.py, line"),
        (lambda: "4", "must be an integer, not '4'"),
        (lambda: 2.5, "must be an integer, not 2.5"),
        (lambda: True, "must be an integer, not True"),
        (lambda: -random.randint(1, 1000), "must be at least 1"),
        (lambda: 10**30, "must be at most"),
        (lambda: 3, "asked for 3 members, but the arrays allow 2"),
    ],
)
def test_a_bad_policy_gives_one_warning(answer, cause):
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        job = SimulatedJob(lambda progress: answer(), 2, size_limit=2).loop(50, amdahl(1, 0))
    assert len(caught) == 1 and job.requests == []


def test_a_slow_policy_is_called_seldom():
    calls = []
    SimulatedJob(lambda progress: calls.append(time.sleep(0.02)), 1).loop(100, amdahl(0.1, 0))
    assert 2 <= len(calls) <= 7


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: dpm.Efficiency(70, MANY), "a fraction up to 1, such as 0.7, not 70"),
        (lambda: dpm.Efficiency(0, MANY), "at_least must be above 0"),
        (lambda: dpm.Efficiency(math.nan, MANY), "at_least must be above 0"),
        (lambda: dpm.Efficiency(0.7, 8), r"such as range\(2, 65\)"),
        (lambda: dpm.Efficiency(0.7, "2-64"), r"such as range\(2, 65\)"),
        (lambda: dpm.Efficiency(0.7, range(4, 2)), "is empty"),
        (lambda: dpm.Deadline(60, range(4)), "each of sizes must be at least 1"),
        (lambda: dpm.Deadline(60, [1.5]), "each of sizes must be an integer"),
        (lambda: dpm.Deadline("2h", MANY), "seconds must be a number"),
    ],
)
def test_bad_arguments_are_named(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()
