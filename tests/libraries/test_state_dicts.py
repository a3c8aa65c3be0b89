"""world.keep of PyTorch's modules, optimisers and schedulers."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

SCRIPT = """
    import os, dpm, torch
    from torch import nn

    torch.set_num_threads(1)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
            self.calls = 0

        def forward(self, x):
            return self.body(x)

    def build(how):
        torch.manual_seed(0)
        return Net() if "own class" in how else Net().body

    def train(world, how):
        os.environ["ENTRIES"] += "."  # which no rehearsal undoes
        model = world.cached("model", lambda: build(how)) if "cached" in how else build(how)
        optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimiser, 4, 0.5)
        if "functions" in how:
            load = len if "no load" in how else lambda it: model.load_state_dict(it)
            world.keep("model", save=lambda: model.state_dict(), load=lambda it: load(it))
        else:
            world.keep("model", model)
        if how != "no optimiser":
            world.keep("optimiser", optimiser)
        world.keep("scheduler", scheduler)
        if how == "reset rate":
            optimiser.param_groups[0]["lr"] = 0.01
        for step in world.steps(30):
            x = torch.tensor(world.rng(1, key=step).random((8, 4)), dtype=torch.float32)
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            (loss * (1 + world.rank * (how == "own gradients" and step % 3 < 2))).backward()
            if step % 3 == 2:  # so a gradient is pending at most changes
                if how != "own gradients":
                    optimiser.step()
                    scheduler.step()
                optimiser.zero_grad()
            if how == "frozen" and step == 15:
                model.eval()[2].requires_grad_(False)
            if how == "own class with a count" and step > 15:
                model.calls += 1
        rehearsals = len(os.environ["ENTRIES"]) - world.generation - 1
        state = [it.tolist() for it in model.state_dict().values()]
        return state, vars(model).get("calls"), rehearsals

    def run(how, **options):
        os.environ["ENTRIES"] = ""
        return dpm.run(train, how, result="all", **options)

    SCHEDULE = {step: 1 if step % 3 else 2 for step in range(11, 30) if step % 3 != 1}
"""
REFUSALS = {
    "no optimiser": 'Call world.keep("optimiser", optimiser)',
    "reset rate": "['param_groups'][0]['lr'] is 0.01 then, but 0.005 in the save",
    "own class with a count": "the steps change `model.calls`",
    "own gradients": "the gradient of its state['0.weight'] differs between ranks 0 and 1",
    "cached, functions, no load": "world.keep('model') has not restored its state[",
}


def test_training_is_the_same_through_many_resizes_with_few_rehearsals(launcher):
    launcher.python(f"""{SCRIPT}
    for how in "", "own class", "functions", "cached", "frozen":
        *result, rehearsals = run(how, schedule=SCHEDULE)
        assert result == [*run(how)[:2]], how
        assert rehearsals <= 6 or how == "functions", (how, rehearsals)
    """)


def test_what_a_state_dict_does_not_restore_is_refused(launcher):
    launcher.python(f"""{SCRIPT}
    for how, words in {REFUSALS}.items():
        try:
            run(how, schedule=SCHEDULE)
        except dpm.UsageError as error:
            assert words in str(error), (how, str(error))
        else:
            raise AssertionError(how)
    """)


def test_gradients_that_one_member_has_accumulated_do_not_reach_more(launcher):
    launcher.python(f"""{SCRIPT}
    import pytest

    with pytest.raises(dpm.UsageError, match="gradients that one member has accumulated"):
        run("", size=1, schedule={{10: 2}})
    saving = dict(checkpoint="saved", checkpoint_every=14)
    result = run("", size=1, **saving)[:2]
    with pytest.raises(dpm.UsageError, match="Resume this checkpoint on one member"):
        run("", size=2, **saving)
    assert run("", size=1, **saving)[:2] == result
    """)
