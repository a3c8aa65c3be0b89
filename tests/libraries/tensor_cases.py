"""The programs of test_tensors.py. The first argument names one, which runs on three processes."""

import os
import signal
import sys
import types

import dpm
import far_device as far
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import remote
import torch

SCHEDULE = {1: 1, 2: 3, 4: 2}


def run(fn, *args, schedule=SCHEDULE, **options):
    return dpm.run(fn, *args, size=2, schedule=schedule, result="all", **options)


def choose(world):
    """A member has another device at each size, and never the first."""
    return 1 + (world.local_rank + world.size) % 3


def make(kind, world, items):
    if kind == "mixed":
        kind = "far" if world.rank % 2 else "numpy"
    if kind in ("numpy", "remote"):
        return remote.asarray(items) if kind == "remote" else items
    if kind == "jax":
        return jax.device_put(items.astype("f4"), jax.devices()[choose(world)])
    device = f"far:{choose(world)}" if "far" in kind else "cpu"
    return torch.tensor(items).to(device, torch.bfloat16 if "16" in kind else None)


def values(it):
    if isinstance(it, torch.Tensor):
        return it.detach().cpu().double().numpy()
    return np.from_dlpack(it, device="cpu") if isinstance(it, remote.Remote) else np.asarray(it)


def uneven(world):
    """Boxes that form no grid on three members, of which one is thinner than the halo."""
    if world.size == 3:
        return [np.s_[:1, :], np.s_[1:, :4], np.s_[1:, 4:]][world.rank]
    return np.s_[:, :] if world.rank == world.size - 1 else np.s_[:0, :0]


def shift(world, kind, has_boxes, periodic):
    """Each step moves the field diagonally, so that it needs the corners."""
    shape, (start, stop) = (
        (12, 9),
        (-(-12 * it // world.size) for it in (world.rank, world.rank + 1)),
    )
    box = uneven(world) if has_boxes else np.s_[start:stop, :]
    first = np.arange(108.0).reshape(shape)[box]
    buffer = make(kind, world, np.pad(first, [(2, 2), (1, 1)], constant_values=7))
    u = world.array("u", shape, halo=(2, 1), periodic=periodic, box=box, buffer=buffer)
    assert type(u.local) is type(u.padded) is type(buffer) and u.dtype == buffer.dtype
    inner = buffer[2:-2, 1:-1]
    for step in world.steps(6):
        u.update_halo()
        u.local = buffer[:-4, 2:] if step % 2 else buffer[4:, :-2]
        inner += 1
    whole = u.gather()
    if world.rank == 0 and ("far" in kind or "cpu" in kind):
        assert (whole.dtype, whole.device.type) == (buffer.dtype, "cpu")
    return None if whole is None else values(whole)


def check_buffers():
    for layout in (False, (True, False)), (True, True), (True, False):
        right = run(shift, "numpy", *layout, schedule=None)
        for kind in "cpu", "cpu16", "far", "far16", "remote", "mixed":
            assert np.array_equal(run(shift, kind, *layout), right), (kind, layout)
    dpm.testing.check_elastic(shift, "far16", False, True)


def check_first_values():
    def fill(world, kind):
        count = len(np.array_split(range(6), world.size)[world.rank])
        buffer = make(kind, world, np.full(count + 2, 9.0))

        def init(start, stop):
            return make(kind, world, np.arange(start, stop, 1.0))

        u = world.array("u", 6, buffer.dtype, halo=1, init=init, buffer=lambda: buffer)
        plain = world.array("plain", 6, init=init)
        for _ in world.steps(5):
            buffer = buffer + 1
            plain.local = u.local
        u.update_halo()
        return world.comm.allgather(values(buffer).tolist()), world.comm.bcast(
            plain.gather()
        ).tolist()

    for kind in "cpu", "far", "far16", "remote":
        assert run(fill, kind) == ([[5, 5, 6, 7, 8], [7, 8, 9, 10, 5]], [5, 6, 7, 8, 9, 10]), kind


def check_traffic():
    def measure(world):
        rows = 3000 // world.size
        buffer = torch.empty(rows + 2, 2002, dtype=torch.float64, device="far")
        box = np.s_[rows * world.rank : rows * (world.rank + 1), :]
        u = world.array("u", (3000, 2000), halo=1, periodic=True, box=box, buffer=buffer)
        for _ in world.steps(2):
            before = far.count("copied_bytes")
            u.update_halo()
            assert 0 < far.count("copied_bytes") - before <= 6 * 8 * sum(buffer.shape)
        return far.count("copied_bytes")

    assert run(measure, schedule={1: 3}) > 3000 * 1000 * 8
    assert far.count("largest_copy") <= 2**23 and far.count("unpinned_bytes") == 0


class Bare:
    """It has nothing but DLPack."""

    def __init__(self, items):
        self.export = items.__dlpack__

    def __dlpack__(self, **options):
        return self.export(**options)

    def __dlpack_device__(self):
        return 1, 0


def check_bad_buffers():
    def declare(world, buffer, **options):
        return world.array("u", 4, buffer=buffer if world.rank else np.zeros(2, "f4"), **options)

    def count(world):
        items = np.zeros(6 // world.size)
        u = world.array("u", 6, buffer=Bare(items))
        for _ in world.steps(5):
            items += 1
        return u.gather()

    def assign(world, dtype, value):
        world.array("u", 4, buffer=torch.zeros(2, dtype=dtype, device="far")).local = value

    assert run(count).tolist() == [5] * 6
    for buffer, text in [
        (lambda: jnp.zeros(2), "cannot be written.* world.before_save"),
        (lambda: torch.zeros(3, device="far"), r"has shape \(3,\)"),
        (lambda: torch.zeros(1, device="far").expand(2), "is broadcast"),
        (lambda: torch.zeros(1).expand(2), "is broadcast"),
        (lambda: torch.zeros(2).to_sparse(), "must be dense"),
        (lambda: torch.zeros(2, device="meta"), "must be dense"),
        (lambda: torch.zeros(2, dtype=torch.bfloat16), "has the dtype.*bfloat16"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            run(lambda world, it: declare(world, it(), dtype="f4"), buffer, schedule=None)
    with pytest.raises(ValueError, match="would lose information"):
        run(assign, torch.int32, torch.full((2,), 0.5), schedule=None)
    with pytest.raises(TypeError, match="give it a tensor of that dtype"):
        run(assign, torch.bfloat16, 0.5, schedule=None)


def check_the_remedy_for_jax():
    def count(world):
        u = world.array("u", 6)
        x = jnp.array(u.local)
        world.before_save(lambda: setattr(u, "local", x))
        for _ in world.steps(6):
            x = x + 1
        u.local = x
        return u.gather()

    assert run(count).tolist() == [6] * 6


def check_safety():
    def misuse(world, kind, way):
        mine, other = (make(kind, world, np.zeros(n)) for n in (6 // world.size, 300_000))
        u = world.array("u", 6, buffer=mine)
        if way == "set-up":
            mine += 1
        for _ in world.steps(5):
            if way == "rebound":
                mine = mine + 1
            elif way == "data":
                mine.data = mine + 1
            else:
                mine += 1
            if way == "undeclared":
                other += 1
        return values(mine).sum() + values(other).sum(), u.gather()

    for kind in "cpu", "cpu16", "far", "remote":
        assert run(misuse, kind, "sound")[0] == 15
        ways = {"rebound": "mine", "undeclared": "other", "set-up": "array 'u'"}
        for way, text in (ways | ({} if kind == "remote" else {"data": "mine"})).items():
            with pytest.raises(dpm.UsageError, match=text):
                run(misuse, kind, way)
                pytest.fail(f"{kind}: {way} has passed")


def check_rehearsals():
    """What a rehearsal does to a tensor that outlasts the entry must be undone."""

    def reset(world, it):
        it.w.zero_()
        world.keep("it", it, "w")
        for _ in world.steps(6):
            it.w += 1
        return it.w.tolist()

    def clear(world, buffer):
        u = world.array("u", 6, buffer=buffer)
        try:
            for _ in world.steps(6):
                buffer += 1
            return u.gather()
        finally:
            buffer.zero_()

    for device in "cpu", "far":
        it = types.SimpleNamespace(w=torch.zeros(2, device=device))
        saving = {"schedule": None, "checkpoint_every": 2}
        assert run(reset, it, checkpoint=f"a-{device}", **saving) == [6, 6], device
        whole = run(clear, torch.zeros(3, device=device), checkpoint=f"b-{device}", **saving)
        assert whole.tolist() == [6] * 6, device


def check_state():
    def add(world, kind):
        first = make(kind, world, np.zeros(4))
        s = world.state(w=first, late=None)
        it = types.SimpleNamespace(w=make(kind, world, np.ones(2)))
        world.keep("it", it, "w")
        for _ in world.steps(6):
            s.w += 1
            s.late = {"w": s.w + 1} if s.late is None else {"w": s.late["w"] + 1}
            it.w += 1
            for held in s.w, s.late["w"], it.w:
                assert (type(held), held.device, held.dtype) == (
                    type(first),
                    first.device,
                    first.dtype,
                )
        return [values(held)[0] for held in (s.w, s.late["w"], it.w)]

    for kind in "far", "far16", "jax", "cpu", "remote":
        assert run(add, kind) == [6, 7, 7], kind
    assert not far.count("used") & 1  # no process has touched the device that none has chosen


def check_shared_state():
    def train(world, kind):
        torch.manual_seed(0)
        flat = make(kind, world, np.zeros(4))
        model = torch.nn.Linear(2, 1).to(flat.device)
        s = world.state(model=model, flat=flat, tail=flat[2:])
        world.state(optimiser=torch.optim.Adam(model.parameters(), 0.1, foreach=False))
        for _ in world.steps(6):
            s.optimiser.zero_grad()
            s.model(torch.ones(2, device=flat.device)).square().sum().backward()
            s.optimiser.step()
            s.tail += 1
        return values(s.model.weight).tolist(), values(s.flat).tolist()

    def keep(world, kind):
        far.set_device(choose(world))
        torch.manual_seed(0)
        x = make(kind, world, np.ones(2, "f4"))
        model = torch.nn.Linear(2, 1).to(x.device)
        optimiser = torch.optim.Adam(model.parameters(), 0.1, foreach=False)
        world.keep("model", model)
        world.keep("optimiser", optimiser)
        for _ in world.steps(6):
            optimiser.zero_grad()
            model(x).square().sum().backward()
            optimiser.step()
        return values(model.weight).tolist()

    def part(world):
        s = world.state(whole=remote.asarray(np.zeros(4)))
        for _ in world.steps(6):
            s.tail = s.whole[2:]

    def differ(world, kind):
        world.state(w=make(kind, world, np.full(2, world.rank)))
        list(world.steps(6))

    def draw(world):
        s = world.state(
            key=jax.random.key(0), half=jnp.ones(2, jnp.bfloat16), weak=jnp.asarray(1.0)
        )
        for _ in world.steps(6):
            s.key, key = jax.random.split(s.key)
            s.half = s.half * s.weak + jax.random.normal(key, 2, jnp.bfloat16)
        return s.half

    assert run(train, "far") == run(train, "cpu", schedule=None)
    assert run(keep, "far") == run(keep, "cpu", schedule=None)
    dpm.testing.check_elastic(draw)
    with pytest.raises(dpm.UsageError, match="two arrays on a device share memory"):
        run(part)
    for kind in "far", "jax", "remote":
        with pytest.raises(dpm.UsageError, match="disagree on the field 'w'"):
            run(differ, kind)


def check_rows():
    def move(world, kind, rule):
        far.set_device(choose(world))
        jax.config.update("jax_default_device", jax.devices()[choose(world)])
        like = make(kind, world, np.arange(14.0).reshape(7, 2))
        rules = {"weight": lambda it: it[:, 0], "owner": lambda it: np.arange(len(it)) % world.size}
        options = {rule: rules[rule]} if rule else {}
        rows = world.rows("rows", lambda: np.array([]) if world.rank else like, **options)
        items = world.rows("items", lambda: [like])
        for _ in world.steps(6):
            rows.local = rows.local + 1
            rows.migrate(np.zeros(len(rows.local), int))
            rows.rebalance()
            for it in rows.local, *items.local:
                assert (type(it), it.device, it.dtype) == (type(like), like.device, like.dtype)
        return sorted(np.concatenate(world.comm.allgather(values(rows.local))).ravel())

    def mix(world):
        world.rows("rows", lambda: make("mixed", world, np.zeros(2)))

    for kind in "cpu", "far", "far16", "jax", "remote":
        for rule in None, "weight", "owner":
            assert run(move, kind, rule) == list(range(6, 20)), (kind, rule)
    dpm.testing.check_elastic(move, "far16", None)
    with pytest.raises(ValueError, match="in torch far"):
        run(mix, schedule=None)
    with pytest.raises(TypeError, match="needs no gradient"):
        run(lambda w: w.rows("r", lambda: torch.ones(2, requires_grad=True)), schedule=None)


def check_tallies():
    def add(world, kind):
        zero = make(kind, world, np.zeros(2))
        tally = world.tally("sum", zero)
        for _ in world.steps(6):
            tally.add(zero + 1)
        assert tally.total().device == zero.device
        return values(tally.total()).tolist()

    for kind in "far", "jax":
        assert run(add, kind) == [2 + 1 + 3 + 3 + 2 + 2] * 2


def carry(world, event):
    far.set_device(choose(world))
    buffer = make("far16", world, np.zeros(6 // world.size))
    u = world.array("u", 6, buffer=buffer)
    s = world.state(far=make("far", world, np.zeros(2)), jax=make("jax", world, np.zeros(2)))
    rows = world.rows("rows", lambda: make("far16", world, np.zeros(0 if world.rank else 5)))
    for step in world.steps(8):
        if step == 5:
            event(world)
        buffer += 1
        s.far, s.jax, rows.local = s.far + 1, s.jax + 1, rows.local + 1
        assert s.far.device == rows.local.device == buffer.device
        assert s.jax.device == jax.devices()[choose(world)]
    totals = (
        values(s.far).sum(),
        values(s.jax).sum(),
        world.comm.allreduce(values(rows.local).sum()),
    )
    whole = u.gather()
    return whole is None or (whole.tolist(), totals) == ([8] * 6, (16, 16, 40))


def die(world):
    if world.rank == 1 and not os.path.exists("died"):
        os.mkdir("died")
        os.kill(os.getpid(), signal.SIGKILL)


def hand_over():
    def grow(world):
        world.grow(1, "host1")

    if dpm.run(carry, grow):
        print("right")


def in_cluster():
    set_up = """
import far_device, torch
mine = torch.zeros(6 // world.size, device=f"far:{world.size}")
u = world.array("u", 6, buffer=mine)
u.local += 1
"""
    with dpm.Cluster(2) as cluster:
        cluster.execute(set_up, setup=True)
        cluster.execute("mine += 1")
        cluster.resize(3)
        assert cluster["u"].tolist() == [2] * 6
        cluster.execute("index = u.local.device.index")
        assert cluster["index"] == [3] * 3


def outlive(event):
    if dpm.run(carry, globals()[event], checkpoint="saved", checkpoint_every=2):
        print("right")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
