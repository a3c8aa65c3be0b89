"""What a program writes to standard error arrives whole."""

from support import DPM

LIKE_OPEN_MPI = (
    "[warn] Epoll ADD(1) on fd 9 failed: the data feed is lost\n"
    "\n"
    "NBC_Progress: an error 75 was found during schedule 0x55 - aborting the schedule\n"
    "[node3:42] pmix_ptl_base: send_msg: write failed: Broken pipe\n"
    "Error in NBC_Start_round() without an end of line"
)


def test_lines_that_look_like_open_mpis_own_are_kept(launcher):
    script = f"""
        import sys, dpm

        def main(world):
            for _ in world.steps(2):
                pass
            sys.stderr.write({LIKE_OPEN_MPI!r})

        dpm.run(main)
    """
    done = launcher.run([*DPM, "run", "--recover", "-n", 1, launcher.write(script)], n=None)
    assert done.stderr == LIKE_OPEN_MPI
