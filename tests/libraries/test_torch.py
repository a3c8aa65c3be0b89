"""PyTorch's tensors, modules and optimisers as declared data and as arguments."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

TRAINING = """
    import sys, types, dpm, torch

    def train(world, way):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        it = types.SimpleNamespace(model=model, optimiser=torch.optim.Adam(model.parameters(), 0.1))
        if way == "one call":
            it = world.state(model=it.model, optimiser=it.optimiser)
        elif way == "two calls":
            world.state(model=it.model)
            it = world.state(optimiser=it.optimiser)
        elif way == "kept":
            world.keep("model", it, "model")
            it.optimiser = world.state(optimiser=it.optimiser).optimiser
        for step in world.steps(9):
            loss = (it.model(torch.ones(2)) - 3).square().sum()
            loss.backward()
            if step % 3 == 2:  # so a gradient is pending at most changes
                it.optimiser.step()
                it.optimiser.zero_grad()
        return set(world.comm.allgather(loss.item()))

    plain = dpm.run(train, "plain", result="all")
    for way in ("one call", "two calls", "kept"):
        assert dpm.run(train, way, result="all") == plain, way
        assert dpm.run(train, way, result="all", schedule={1: 1, 4: 2}) == plain, way
    dpm.testing.check_elastic(train, "one call")
"""

VIEWS = """
    import dpm, torch

    def add(world):
        flat, mixed = torch.zeros(6, dtype=torch.bfloat16), torch.zeros(3)
        square = flat[2:].view(2, 2).T
        s = world.state(flat=flat, square=square, mixed=mixed, array=mixed.numpy()[1:])
        world.state(tail=flat[4:], sparse=torch.eye(2).to_sparse(), empty=torch.empty(0))
        for _ in world.steps(4):
            s.square += 1
            s.array += 1
        return world.comm.allgather((s.flat.tolist(), s.tail.tolist(), s.mixed.tolist()))

    right = [0, 0, 4, 4, 4, 4], [4, 4], [0, 4, 4]
    assert dpm.run(add, result="all", schedule={1: 1, 2: 2}) == [right] * 2
"""

COMPARED = """
    import dpm, pytest, torch
    from mpi4py import MPI

    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(2, 2)
        optimiser = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimiser.step()
        return torch.rand(3), model, optimiser

    def hold(world, index):
        world.state(it=make(world.rank)[index])
        list(world.steps(2))

    def weigh(world, by):
        list(world.steps(2))
        return torch.tensor([2e30, 1 + by * world.generation], dtype=torch.float64)

    for index in range(3):
        dpm.run(lambda world, it: None, make(0)[index])
        with pytest.raises(ValueError, match="argument 1 of the function differs"):
            dpm.run(lambda world, it: None, make(MPI.COMM_WORLD.rank)[index])
        with pytest.raises(dpm.UsageError, match="disagree on the field 'it'"):
            dpm.run(hold, index, schedule={1: 1})
    dpm.testing.check_elastic(weigh, 1e-13)
    with pytest.raises(AssertionError, match=r"the result\\[1\\] is 1.0 at a fixed size"):
        dpm.testing.check_elastic(weigh, 0.5)
"""


@pytest.mark.parametrize("script", [TRAINING, VIEWS, COMPARED], ids=["training", "views", "equal"])
def test_it_gives_the_right_answer(launcher, script):
    launcher.python(script)


RESUMED = """
    import dpm, pytest, torch

    def run(x, weight):
        torch.manual_seed(weight)
        model = torch.nn.Linear(3, 1)

        def fn(world, y):
            for _ in world.steps(4):
                pass
            return (x + y).sum().item(), model.bias.numel(), world.generation

        return dpm.run(fn, torch.ones(3), checkpoint="saved", checkpoint_every=2, result="all")

    assert [run(torch.ones(3), 0) for _ in range(2)] == [(6, 1, 0), (6, 1, 1)]
    with pytest.raises(dpm.UsageError, match="x differs"):
        run(torch.tensor([1.0, 1, 2]), 0)
    with pytest.raises(dpm.UsageError, match="model differs"):
        run(torch.ones(3), 1)
"""


def test_equal_tensors_are_the_same_at_a_resume(launcher):
    launcher.python(RESUMED)


def test_a_task_has_the_scripts_settings(launcher):
    script = """
        import dpm, torch

        def look():
            return torch.ones(1).dtype, torch.is_grad_enabled(), torch.backends.cudnn.benchmark

        with dpm.Executor(1) as pool:
            for dtype, flag in (torch.float64, False), (torch.float32, True):
                torch.set_default_dtype(dtype)
                torch.set_grad_enabled(flag)
                torch.backends.cudnn.benchmark = not flag
                assert pool.submit(look).result() == (dtype, flag, not flag)
    """
    launcher.python(script, n=None)
