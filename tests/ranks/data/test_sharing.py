"""Fields of state and kept attributes go on sharing the objects and the memory that they share."""

import array
import itertools
import types

import dpm
import numpy as np
import pytest
from dpm._base.copies import copy_together
from dpm._base.footprints import is_plainly_unshared
from mpi4py import MPI

N = MPI.COMM_WORLD.size
WANDER = {"size": 1, "schedule": {2: 2, 3: 1, 4: 2}, "leavers": "park", "result": "all"}
STEPS = 6


def make_views(seed):
    """Five arrays, most of them views of two bases, and some within a list or an object."""
    rng = np.random.default_rng(seed)
    bases = [np.arange(24.0), np.arange(24).astype(">i4")]
    forms = [
        lambda it: it,
        lambda it: it[rng.integers(12) :][: rng.integers(1, 12)],
        lambda it: it[:: rng.choice([-3, -1, 2])],
        lambda it: it.reshape(4, 6).T,
        lambda it: it.reshape(4, 6)[:, rng.integers(6)],
        lambda it: it[4:8].view(np.uint8)[::8],
        lambda it: it.view(np.recarray)[3:],
        lambda it: it.copy(),
    ]
    views = [forms[rng.integers(len(forms))](bases[rng.integers(2)]) for _ in range(5)]
    return {"a": views[0], "b": views[1], "c": [views[2]], "d": Box(views[3]), "e": views[4]}


class Box:
    def __init__(self, inner):
        self.inner = inner


def open_views(a, b, c, d, e):
    return [a, b, c[0], d.inner, e]


def advance(views, step):
    for number, view in enumerate(views):
        view[...] = (np.asarray(view) // 2 + number + step) % 100


def describe(views):
    sharing = [np.shares_memory(*pair) for pair in itertools.combinations(views, 2)]
    return [(type(it), it.dtype.str, it.tolist()) for it in views], sharing


def plain_answer(seed):
    views = open_views(**make_views(seed))
    for step in range(STEPS):
        advance(views, step)
    return describe(views)


def share_views(world, seed):
    made = make_views(seed)
    holder = types.SimpleNamespace(**made)
    world.keep("first", holder, "a")
    world.keep("second", holder, "b")
    s = world.state()
    if "c" not in dir(s):
        s.c, s.d, s.e = made["c"], made["d"], made["e"]
    views = open_views(holder.a, holder.b, s.c, s.d, s.e)
    for step in world.steps(STEPS):
        if step == 3 and world.context == "fail":
            raise KeyError("stop")
        advance(views, step)
    return world.comm.allgather(describe(views))


@pytest.mark.parametrize("seed", range(12))
def test_views_share_on_survivors_and_newcomers(seed):
    assert dpm.run(share_views, seed, **WANDER) == [plain_answer(seed)] * 2


@pytest.mark.parametrize("seed", range(12))
def test_views_share_after_a_resume(seed, shared_tmp_path):
    options = {"checkpoint": shared_tmp_path, "checkpoint_every": 2, "result": "all"}
    with pytest.raises(dpm.MemberError, match="stop"):
        dpm.run(share_views, seed, context="fail", **options)
    assert dpm.run(share_views, seed, **options) == [plain_answer(seed)] * N


def test_first_values_and_copies_share_as_their_originals_do():
    def fn(world):
        for seed in range(300):
            made, untouched = make_views(seed), describe(open_views(**make_views(seed)))
            s = world.state(**made)
            for copies in ({name: getattr(s, name) for name in made}, copy_together(made)):
                for step in range(STEPS):
                    advance(open_views(**copies), step)
                assert describe(open_views(**copies)) == plain_answer(seed)
            assert describe(open_views(**made)) == untouched
            for name in made:
                delattr(s, name)

    dpm.run(fn)


def in_one_call(world, it):
    return world.state(flat=it.flat, optimiser=it.optimiser)


def in_two_calls(world, it):
    flat = world.state(flat=it.flat).flat
    return types.SimpleNamespace(flat=flat, optimiser=world.state(optimiser=it.optimiser).optimiser)


def kept_first(world, it):
    world.keep("model", it, "flat")
    return types.SimpleNamespace(flat=it.flat, optimiser=world.state(o=it.optimiser).o)


def kept_last(world, it):
    s = world.state(flat=it.flat)
    world.keep("optimiser", it, "optimiser")
    return types.SimpleNamespace(flat=s.flat, optimiser=it.optimiser)


def kept_apart(world, it):
    world.keep("model", it, "flat")
    world.keep("optimiser", it, "optimiser")
    return it


@pytest.mark.parametrize("declare", [in_one_call, in_two_calls, kept_first, kept_last, kept_apart])
@pytest.mark.parametrize("is_view", [False, True])
def test_an_optimiser_trains_the_declared_model(declare, is_view):
    def fn(world):
        flat = np.zeros(5)
        optimiser = Box(flat[:4].reshape(2, 2) if is_view else flat)
        it = declare(world, types.SimpleNamespace(flat=flat, optimiser=optimiser))
        for _ in world.steps(STEPS):
            it.optimiser.inner += 1
        return world.comm.allgather(it.flat[:4].tolist())

    assert dpm.run(fn, **WANDER) == [[STEPS] * 4] * 2


def test_lists_and_views_of_arrays_of_objects_are_shared():
    def fn(world):
        log, names = [], np.array(["a", "b", None])
        s = world.state(log=log, logs={"main": log}, names=names, last=names[::-2])
        for step in world.steps(STEPS):
            s.log.append(step)
            s.names[2] = f"step {step}"
        return world.comm.allgather((s.logs["main"], s.last.tolist()))

    assert dpm.run(fn, **WANDER) == [([*range(STEPS)], ["step 5", "a"])] * 2


@pytest.mark.parametrize("kind", [np.ndarray, np.recarray])
@pytest.mark.parametrize("way", ["first value", "assigned", "kept"])
def test_a_record_stays_a_part_of_its_array(way, kind):
    def fn(world):
        bodies = np.zeros(3, [("id", "u1"), ("x", ">f8")]).view(kind)
        if way == "kept":
            world.keep("it", it := types.SimpleNamespace(all=bodies, sun=bodies[1]), "all", "sun")
        else:
            it = world.state(all=bodies, sun=bodies[1] if way == "first value" else None)
        for step in world.steps(STEPS):
            if step == 0 and way == "assigned":
                it.sun = it.all[1]
            it.all["x"] += 1
            it.sun["id"] += 2
        assert type(it.sun) is type(it.all[1])
        return world.comm.allgather((it.sun.item(), it.all["id"].tolist()))

    assert dpm.run(fn, **WANDER) == [((2 * STEPS, STEPS), [0, 2 * STEPS, 0])] * 2


def test_a_record_stays_a_part_of_its_array_after_a_resume(shared_tmp_path):
    def fn(world):
        s = world.state(all=np.zeros(3, [("x", "f8")]), sun=None)
        for step in world.steps(STEPS):
            s.sun = s.all[1] if step == 0 else s.sun
            s.all["x"] += 1
        return s.sun["x"]

    options = {"checkpoint": shared_tmp_path, "checkpoint_every": 4, "result": "all"}
    assert [dpm.run(fn, **options), dpm.run(fn, **options)] == [STEPS, STEPS]


def test_a_record_of_a_block_is_refused():
    def fn(world):
        world.state(first=world.array("u", 4, dtype=[("x", "f8")]).local[0])

    with pytest.raises(dpm.Error, match=r"'first'.* shares memory with array 'u'"):
        dpm.run(fn)


@pytest.mark.parametrize("make", [bytearray, lambda data: array.array("B", data)])
@pytest.mark.parametrize("way", ["first value", "assigned"])
def test_a_view_of_a_declared_buffer_is_refused(way, make):
    def fn(world):
        raw = make(bytes(8))
        s = world.state(raw=raw, view=np.frombuffer(raw) if way == "first value" else None)
        for step in world.steps(STEPS):
            if step == 0 and way == "assigned":
                s.view = np.frombuffer(s.raw)[:1]

    with pytest.raises(dpm.Error, match=r"'raw'.*'view'.* is a view of .*Declare only"):
        dpm.run(fn, **WANDER)


def test_plain_data_that_starts_a_later_field_is_copied_anew():
    def fn(world):
        zeros, buffer = np.zeros(1), np.zeros(1)
        s = world.state(first=zeros, before=buffer)
        buffer += 1
        world.state(after=buffer)
        for _ in world.steps(STEPS):
            s.first += 1
        world.state(second=zeros)
        return [it.item() for it in (s.first, s.second, s.before, s.after)]

    assert dpm.run(fn, result="all") == dpm.run(fn, **WANDER) == [STEPS, 0, 0, 1]


@pytest.mark.parametrize("options", [{}, WANDER])
def test_an_object_that_refers_to_the_original_of_an_old_field_is_refused(options):
    def fn(world):
        world.state(model=(model := np.zeros(2)))
        list(world.steps(STEPS))
        world.state(optimiser=Box(model))

    with pytest.raises(dpm.Error, match=r"'optimiser'.*sharing.*'model'.*in one call"):
        dpm.run(fn, **options)


def test_a_base_that_comes_after_its_view_is_refused():
    def fn(world):
        flat = np.zeros(4)
        world.state(part=flat[:2])
        world.state(flat=flat)

    with pytest.raises(dpm.Error, match=r"'flat'.*sharing.*'part'.*in one call"):
        dpm.run(fn)


@pytest.mark.parametrize("has_buffer", [False, True])
@pytest.mark.parametrize("way", ["first value", "assigned", "kept"])
def test_a_view_of_a_block_is_refused(way, has_buffer):
    def fn(world):
        view = world.array("u", 4, buffer=np.zeros(4) if has_buffer else None).local[:2]
        if way == "first value":
            world.state(edge=view)
        elif way == "assigned":
            world.state().edge = [view]
        else:
            world.keep("it", types.SimpleNamespace(edge=view), "edge")
        list(world.steps(STEPS))

    with pytest.raises(dpm.Error, match=r"'edge'.* shares memory with array 'u'.*copy\(\)"):
        dpm.run(fn, **WANDER)


def test_one_shared_object_among_many_records_stays_shared():
    def fn(world):
        memory, shared = np.zeros(4), []
        log = [{"step": step, "x": np.zeros(2)} for step in range(100)]
        s = world.state(a=[*log[:50], shared, memory[:3]], b=[*log[50:], shared, memory[2:]])
        for _ in world.steps(STEPS):
            pass
        return world.comm.allgather((s.a[-2] is s.b[-2], np.shares_memory(s.a[-1], s.b[-1])))

    assert dpm.run(fn, **WANDER) == [(True, True)] * 2


def test_the_quick_test_of_sharing_finds_each_kind():
    def is_unshared(*last):
        return is_plainly_unshared([[step] for step in range(100)], *last)

    memory, inner, cycle = np.zeros(6), [], []
    cycle.append(cycle)
    assert is_unshared(memory[:3], {"a": (memory[3:], inner)})
    assert not is_unshared(memory[:3], {"a": memory[:1:-1]})
    assert not is_unshared([inner], {"a": inner})
    assert not is_unshared([([],)] * 2)
    assert not is_unshared(cycle)
    assert not is_unshared(np.empty(1, object))
