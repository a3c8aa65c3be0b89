"""Policies in real jobs, whose work is modelled by sleeping."""

from support import DPM


def test_efficiency_from_the_shell_follows_the_work(launcher):
    """At first the work scales perfectly. Later it is smaller, and two members are slower."""
    source = """
        import time, dpm

        def work(world):
            s = world.state(steps_at_two=0)
            for step in world.steps():
                s.steps_at_two += world.size == 2
                time.sleep(0.3 / world.size if s.steps_at_two < 15 else 0.01 * world.size)
                if world.size == 1 and s.steps_at_two:
                    return [change.new_size for change in world.history], s.steps_at_two > 15

        if result := dpm.run(work, size=1):
            print(*result)
    """
    done = launcher.run([*DPM, "run", "-n", 2, "--efficiency", "60%", launcher.write(source)], None)
    assert done.stdout == "[2, 1] True\n", done.stderr
    assert "dpm: keeping to size 2 for an efficiency of 60%" in done.stderr
    assert "dpm: measuring again: a step has gone from" in done.stderr


def test_a_deadline_spawns_members_in_a_nested_loop_up_to_the_arrays_limit(launcher):
    source = """
        import time, dpm

        def work(world):
            world.array("u", 4, halo=2)
            for step in world.steps(10_000):
                for inner in world.steps(3, "inner"):
                    time.sleep(0.01 / world.size)
                if world.size > 1:
                    return world.size

        print(dpm.run(work, policy=dpm.Deadline(60, range(1, 9))))
    """
    done = launcher.python(source, n=1)
    assert done.stdout == "2\n" and "going to size 2 for the deadline" in done.stderr


def test_a_new_rank_0_knows_what_the_old_one_has_learnt(launcher):
    source = """
        import time, warnings, dpm

        warnings.simplefilter("always")

        def policy(progress):
            if progress.size == 3:
                return 2 if 2 not in progress.step_seconds else 1 / 0
            seen.append(progress)
            return 1 / 0

        def work(world):
            world.scratch("seen")
            for step in world.steps():
                time.sleep(0.01)
                if world.size == 2 and world.comm.bcast(len(seen) > 1):
                    world.remove([0])
                if world.size == 1 and seen:
                    return sorted(seen[0].step_seconds), seen[0].steps, seen[0].seconds > 0.3

        seen = []
        if result := dpm.run(work, policy=policy):
            print(result)
    """
    done = launcher.python(source, n=3)
    assert done.stdout == "([1, 2, 3], None, True)\n"
    assert done.stderr.count("the policy raised ZeroDivisionError") == 1


def test_a_refused_size_is_not_asked_for_again_and_again(launcher):
    source = """
        import time, warnings, dpm

        warnings.simplefilter("always")

        def policy(progress):
            seen.append(progress)
            return 100_000

        def work(world):
            world.scratch("seen")
            for step in world.steps():
                time.sleep(0.01)
                if seen and seen[-1].seconds > 1.8:
                    return world.size, list(seen[-1]._notes.refused)

        seen = []
        print(dpm.run(work, policy=policy))
    """
    done = launcher.python(source, n=1)
    assert done.stdout == "(1, [100000])\n" and done.stderr.count("was refused") == 1


def test_a_relaunch_goes_on_with_what_the_policy_has_learnt(launcher):
    """The first launch measures size 1 and dies at size 2, where the second one stays."""
    source = """
        import os, signal, time, dpm

        def work(world):
            s = world.state(steps_at_two=0)
            for step in world.steps():
                s.steps_at_two += world.size == 2
                if s.steps_at_two == 3 and os.environ["DPM_LAUNCH"] == "0":
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.2 / world.size)
                if s.steps_at_two == 40:
                    return

        policy = dpm.Efficiency(0.6, [1, 2])
        dpm.run(work, size=1, policy=policy, checkpoint="saved", checkpoint_every=1)
    """
    done = launcher.run([*DPM, "run", "--recover", "-n", 2, launcher.write(source)], None)
    assert "launching again" in done.stderr and "trying size 1" not in done.stderr
    assert "keeping to size 2 for an efficiency of 60%: it is 100% at 1, " in done.stderr


def test_a_relaunchs_first_size_is_not_taken_for_someone_elses_choice(launcher):
    source = """
        import os, signal, time, dpm

        def work(world):
            for step in world.steps(10_000):
                time.sleep(0.02 / world.size)
                if world.size == 2 and os.environ["DPM_LAUNCH"] == "1":
                    return
                if world.size == 2 and step % 50 == 49 and step > 80:
                    os.kill(os.getpid(), signal.SIGKILL)

        dpm.run(work, size=1)
    """
    flags = ["--recover", "--deadline", "110s", "--sizes", "1,2", "-n", 2]
    said = launcher.run([*DPM, "run", *flags, launcher.write(source)], None).stderr
    assert "launching again" in said and "did not ask" not in said


def test_a_deadline_counts_the_initializer(launcher):
    source = """
        import time, dpm

        def work(world):
            for step in world.steps(10_000):
                time.sleep(0.01)
                if world.size == 2:
                    return

        dpm.run(work, size=1, policy=dpm.Deadline(2, [1, 2]), initializer=lambda: time.sleep(2))
    """
    assert "and the time is up" in launcher.python(source, n=2).stderr
