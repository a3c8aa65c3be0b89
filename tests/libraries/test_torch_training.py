"""examples/torch_training.py, against its plain form and against PyTorch's own BatchNorm."""

import importlib.util

import pytest
from example_runs.checks import CHECKS, EXAMPLES, PLAIN_FORMS, Example, count_lines

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

TRAINING = Example(
    "torch_training",
    "loss.backward",
    60,
    15,
    15,
    numbers=lambda result, folder: result.numpy(),
    tolerance=1e-5,
)
IMPORT = f"""
    import sys
    sys.path.insert(0, {str(EXAMPLES)!r})
    import dpm, pytest, torch, torch_training as example

    def run(schedule):
        return dpm.run(example.train, 2, size=1, schedule=schedule, result="all")
"""


@pytest.mark.parametrize("check", CHECKS)
def test_it_gives_the_answer_of_its_plain_form(launcher, check):
    check(launcher, TRAINING)


def test_it_has_at_most_five_more_lines():
    ported, plain = (count_lines(it / "torch_training.py") for it in (EXAMPLES, PLAIN_FORMS))
    assert ported <= plain + 5


def test_an_epoch_has_each_sample_once(launcher):
    script = """
    from mpi4py import MPI

    def note(module, inputs):
        if isinstance(module, torch.nn.Sequential) and module.training:
            seen.extend(map(tuple, inputs[0].tolist()))

    seen = []
    torch.nn.modules.module.register_module_forward_pre_hook(note)
    dpm.run(example.train, 1, size=1, schedule={3: 3, 11: 2})
    seen = MPI.COMM_WORLD.allreduce(seen)
    assert len(seen) == len(set(seen)) == example.SAMPLES
    """
    launcher.python(IMPORT + script, n=3)


def test_its_batch_norm_is_pytorchs_and_pytorchs_own_is_refused(launcher):
    """On several members, each would have running statistics of its own share."""
    script = """
    resized = run({5: 3, 25: 2})
    example.SyncBatchNorm = lambda width, comm: torch.nn.BatchNorm1d(width)
    assert torch.allclose(resized, run(None), atol=1e-4)
    with pytest.raises(dpm.UsageError, match="members disagree on .*'model'.*running_mean"):
        run({5: 3, 25: 2})
    """
    launcher.python(IMPORT + script, n=3)
