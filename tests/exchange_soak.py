"""exchange_soak.py COUNT: that many exchanges in a row, each checked, in level memory."""

import sys

import dpm
import psutil
from mpi4py import MPI

COMM = MPI.COMM_WORLD
METHODS = "auto", "dense", "nbx"


def payload(number, source, destination):
    """Some pairs are left out, and one payload in a thousand is too long to ride along."""
    if (number + source + 2 * destination) % 5:
        return b"%d %d" % (number, source) * (1 if number % 1000 else 1000)
    return None


def main(count):
    rank, ranks, memory = COMM.rank, range(COMM.size), {}
    for number in range(count):
        sent = {peer: data for peer in ranks if (data := payload(number, rank, peer))}
        wanted = {peer: data for peer in ranks if (data := payload(number, peer, rank))}
        assert dpm.exchange(sent, COMM, METHODS[number // 7 % 3]) == wanted, number
        if number in (count // 10, count - 1):
            memory[number] = psutil.Process().memory_info().rss
    early, late = memory.values()
    assert late < early + 2**20
    if rank == 0:
        print(f"{count:,} exchanges, all right; {early:,} -> {late:,} bytes of memory")


if __name__ == "__main__":
    main(int(sys.argv[1]))
