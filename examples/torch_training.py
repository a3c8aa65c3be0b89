"""Data-parallel training of a PyTorch classifier, with Adam and batch normalisation.

A step takes the same batch at every size, and each member computes a share of it. The gradients
and BatchNorm's statistics are summed over all shares, so the size changes only their rounding.
"""

from typing import Any

import dpm
import torch
from mpi4py import MPI
from torch import Tensor, nn

SAMPLES, FEATURES, CLASSES, BATCH = 1000, 20, 4, 50


class Sum(torch.autograd.Function):
    """The sum over all members, through which gradients flow back."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, comm: MPI.Comm) -> Tensor:
        ctx.comm, total = comm, own.detach().clone(memory_format=torch.contiguous_format)
        comm.Allreduce(MPI.IN_PLACE, total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return Sum.apply(gradient, ctx.comm), None


class SyncBatchNorm(nn.BatchNorm1d):
    """Normalises by the whole batch. PyTorch's own needs torch.distributed and a GPU."""

    def __init__(self, width: int, comm: MPI.Comm) -> None:
        super().__init__(width)
        self.comm = comm

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        mean = Sum.apply(x.sum(0), self.comm) / BATCH
        variance = Sum.apply((x - mean).square().sum(0), self.comm) / BATCH
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_var.lerp_(variance.detach() * BATCH / (BATCH - 1), self.momentum)
        return (x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias


def train(world: dpm.World, epochs: int) -> Tensor:
    torch.manual_seed(0)
    x = torch.randn(SAMPLES, FEATURES)
    y = (x @ torch.randn(FEATURES, CLASSES)).argmax(1)
    hidden = nn.Linear(FEATURES, 64, bias=False), SyncBatchNorm(64, world.comm), nn.Tanh()
    model = nn.Sequential(*hidden, nn.Linear(64, CLASSES))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    world.keep("model", model)
    world.keep("optimiser", optimiser)
    for step in world.steps(epochs * SAMPLES // BATCH):
        # The step alone gives the batch, so an epoch has each sample once, whatever the sizes.
        epoch, start = divmod(step * BATCH, SAMPLES)
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
        share = order[start : start + BATCH][world.rank :: world.size]
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(x[share]), y[share], reduction="sum") / BATCH
        loss.backward()
        for parameter in model.parameters():
            world.comm.Allreduce(MPI.IN_PLACE, parameter.grad)
        optimiser.step()
    return nn.functional.cross_entropy(model.eval()(x), y, reduction="none").detach()


if __name__ == "__main__":
    result = dpm.run(train, 3, schedule={15: 4, 35: 3})
    if result is not None:
        print(f"The mean loss is {result.mean():.3f}")
