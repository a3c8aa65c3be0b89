"""wiretap.py FILE COMMAND...: run it on host0 of hosts.sh, and record what others could read.

That is each packet between the test hosts, and the command line of each process of the test.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

ALL_PROTOCOLS, SO_RCVBUFFORCE = 3, 33


def record_packets(tap, packets):
    while True:
        packet, (interface, *_) = tap.recvfrom(1 << 17)
        if interface.startswith("port"):
            packets.append(packet)


if __name__ == "__main__":
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS))
    tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 28)
    packets, lines = [], set()
    root = psutil.Process(1 if "SLURM_CONF" in os.environ else None)  # Slurm has its own pids
    threading.Thread(target=record_packets, args=(tap, packets), daemon=True).start()
    job = subprocess.Popen(sys.argv[2:], env=os.environ | {"PYTHON_API_TOKEN": "hunter2-4711"})
    while job.poll() is None:
        for process in root.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                lines.add(" ".join(process.cmdline()).encode())
        time.sleep(0.05)
    Path(sys.argv[1]).write_bytes(b"\n".join([*packets, *lines]))
    sys.exit(job.returncode)
