"""Growing examples/torch_training.py from 1 to 2, against torchrun restarting at the new size.

Both are timed from the end of the last step at the old size to the end of the first at the new one.
torchrun's second agent starts while the first worker trains. That worker saves at every step, so
that no step is lost.
"""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

REPEATS = 5
TRAINING_SECONDS = 3  # before the grow is asked for
DEADLINE = ["timeout", "100"]
SCRIPT = str(Path(__file__).resolve())
EXAMPLES = str(Path(SCRIPT).parents[1] / "examples")


def print_each_step(size: Callable[[], int], rank: Callable[[], int]) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def hook(*_: object) -> None:
        if rank() == 0:
            print("step", size(), time.monotonic(), flush=True)

    register_optimizer_step_post_hook(hook)


def by_dpm(name: str) -> None:
    import dpm

    def start() -> None:
        print_each_step(lambda: dpm.current_world().size, lambda: dpm.current_world().rank)

    sys.path.append(EXAMPLES)
    train = importlib.import_module("torch_training").train
    dpm.run(train, 10**6, size=1, name=name, initializer=start)


def by_torchrun() -> None:
    """The example's model and batches. On a CPU, PyTorch's BatchNorm is each worker's own."""
    import torch
    from torch import distributed, nn

    distributed.init_process_group("gloo")
    rank, size = distributed.get_rank(), distributed.get_world_size()
    print_each_step(lambda: size, lambda: rank)
    torch.manual_seed(0)
    x = torch.randn(1000, 20)
    y = (x @ torch.randn(20, 4)).argmax(1)
    layers = nn.Linear(20, 64, bias=False), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 4)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimiser, first = torch.optim.Adam(model.parameters(), lr=0.01), 0
    if os.path.exists("saved.pt"):
        first, weights, moments = torch.load("saved.pt")
        model.load_state_dict(weights)
        optimiser.load_state_dict(moments)
    for step in range(first, 10**7):
        epoch, start = divmod(step * 50, 1000)
        order = torch.randperm(1000, generator=torch.Generator().manual_seed(epoch))
        share = order[start : start + 50][rank::size]
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[share]), y[share]).backward()
        optimiser.step()
        if rank == 0:
            torch.save((step + 1, model.state_dict(), optimiser.state_dict()), "draft.pt")
            os.replace("draft.pt", "saved.pt")


@contextlib.contextmanager
def running(command: list[str], folder: str) -> Iterator[None]:
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    settings["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or restarted workers can hang
    with open(f"{folder}/log", "a") as log:
        process = subprocess.Popen(
            [*DEADLINE, *command], cwd=folder, env=os.environ | settings, stdout=log, stderr=log
        )
    try:
        yield
    finally:
        process.terminate()
        process.wait()


def await_steps(folder: str, size: int) -> list[float]:
    deadline, log = time.monotonic() + 60, Path(folder, "log")
    while time.monotonic() < deadline:
        time.sleep(0.5)
        lines = log.read_text().split("\n")[:-1]
        if times := [float(it.split()[2]) for it in lines if it.startswith(f"step {size} ")]:
            return times
    raise TimeoutError(f"no step on {size} processes:\n" + "\n".join(lines[-20:]))


def time_grow(job: list[str], request: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder, running(job, folder):
        await_steps(folder, 1)
        time.sleep(TRAINING_SECONDS)
        with running(request, folder):
            return await_steps(folder, 2)[0] - await_steps(folder, 1)[-1]


def time_torchrun() -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--nproc-per-node=1"]
    agent += "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"
    agent += "--rdzv-conf=last_call_timeout=1", "--monitor-interval=0.01", "--max-restarts=3"
    agent += SCRIPT, "by_torchrun"
    return time_grow(agent, agent)


def compare() -> None:
    from harness import mpiexec, report

    def time_dpm(launched: int) -> float:
        name = f"torch-grow-{os.getpid()}"
        job = [*mpiexec(launched), sys.executable, SCRIPT, "by_dpm", name]
        return time_grow(job, [sys.executable, "-m", "dpm", "resize", name, "2"])

    turns = [(time_dpm(2), time_dpm(1), time_torchrun()) for _ in range(REPEATS)]
    parked, spawned, theirs = zip(*turns, strict=True)
    for way, ours in ("into a parked process", parked), ("by a background spawn", spawned):
        report(f"grow PyTorch training 1 → 2, {way}", ours, "torchrun's restart", theirs, 1 / 20)


if __name__ == "__main__" and sys.argv[1:]:
    globals()[sys.argv[1]](*sys.argv[2:])
elif __name__ == "__main__" and importlib.util.find_spec("torch"):
    compare()
elif __name__ == "__main__":
    print("The comparison with torchrun is left out: it needs PyTorch", file=sys.stderr)
