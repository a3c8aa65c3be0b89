"""Boxes that tile an array in irregular ways."""


def cuts():
    """A Hypothesis strategy for the plan of `box_of`."""
    from hypothesis import strategies as st

    return st.lists(st.tuples(st.integers(0, 2), st.floats(0, 1)), min_size=1, max_size=4)


def box_of(shape, plan, size, rank):
    """Halve the ranks again and again, and cut their box at each next axis and fraction."""
    box, first, depth = [slice(0, length) for length in shape], 0, 0
    while size > 1:
        axis, fraction = plan[depth % len(plan)]
        side = box[axis := axis % len(shape)]
        cut, half = side.start + round(fraction * (side.stop - side.start)), size // 2
        if rank < first + half:
            box[axis], size = slice(cut, side.stop), half  # so that ranks are not in order
        else:
            box[axis], first, size = slice(side.start, cut), first + half, size - half
        depth += 1
    return tuple(box)
