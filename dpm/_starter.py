"""Becomes the program of a launch process: ``_starter.py _PROGRAM _ARGUMENT...``.

A launcher takes words such as ``:`` and ``--mca`` for its own wherever they stand, so each word
comes with an underscore in front. So that it starts quickly, this script needs nothing of dpm.
"""

import os
import signal
import sys

if __name__ == "__main__":
    # A scheduler's warning must not kill a script that has yet to import dpm.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # Hydra passes its own mask on
    words = [word[1:] for word in sys.argv[1:]]
    os.execv(words[0], words)
