"""Sets up signals, and becomes another program. So that it starts quickly, it needs nothing of dpm.

``_starter.py rank _PROGRAM _ARGUMENT...`` becomes a launch process. A launcher takes words such as
``:`` and ``--mca`` for its own wherever they stand, so each comes with an underscore in front.

``_starter.py daemon PROGRAM ARGUMENT...`` becomes Open MPI's daemon on another node.
"""

import os
import signal
import sys

if __name__ == "__main__":
    role, *words = sys.argv[1:]
    if role == "daemon":
        # At a scheduler's SIGTERM, it would kill its ranks before they could save.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    else:
        words = [word[1:] for word in words]
        # A scheduler's warning must not kill a script that has yet to import dpm.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # Hydra passes its mask on
    os.execvp(words[0], words)
