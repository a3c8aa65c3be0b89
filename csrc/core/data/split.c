/* Making a split, from its boxes or from a grid of ranks. */
#include "base/error.h"
#include "base/hash.h"
#include "data/private.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double most_bytes = 9.2e18; /* so that every index and offset fits in 63 bits */

static double padded_volume(const dpm_axis *axes, int axis_count)
{
    double volume = 1;
    for (int axis = 0; axis < axis_count; axis++)
        volume *= (double)axes[axis].length + 4.0 * axes[axis].halo;
    return volume;
}

static int allocate_split(const dpm_axis *axes, int axis_count, int size, dpm_split **made)
{
    if (!axes || axis_count < 1 || axis_count > DPM_MOST_AXES || size < 1)
        return dpm_fail(DPM_ERR_ARGUMENT, "a split needs 1 to %d axes, and at least one rank",
                        DPM_MOST_AXES);
    for (int axis = 0; axis < axis_count; axis++)
        if (axes[axis].halo < 0 || axes[axis].halo > axes[axis].length)
            return dpm_fail(DPM_ERR_ARGUMENT,
                            "axis %d has a length of %" PRId64
                            " and a halo of %d, but a halo must be from 0 to the length",
                            axis, axes[axis].length, axes[axis].halo);
    if (padded_volume(axes, axis_count) > most_bytes)
        return dpm_fail(DPM_ERR_ARGUMENT, "an array has more items than can be addressed");
    size_t count = (size_t)axis_count;
    dpm_split *split = *made =
        calloc(1, sizeof *split + count * (sizeof(dpm_axis) + (size_t)size * sizeof(dpm_range)));
    if (!split)
        return dpm_no_memory();
    *split = (dpm_split){axis_count, size, 0, (dpm_axis *)(split + 1), NULL};
    split->boxes = (dpm_range *)(split->axes + count);
    for (int axis = 0; axis < axis_count; axis++)
        split->axes[axis] =
            (dpm_axis){axes[axis].length, axes[axis].halo, axes[axis].periodic && axes[axis].halo};
    return DPM_OK;
}

static void seal(dpm_split *split)
{
    const char *start = (const char *)split->axes;
    const char *end = (const char *)dpm_box_of(split, split->size);
    split->digest = dpm_hash(start, (size_t)(end - start), (uint64_t)split->axis_count);
}

int dpm_split_create(const dpm_axis *axes, int axis_count, const dpm_range *boxes, int size,
                     dpm_split **split)
{
    *split = NULL;
    if (!boxes)
        return dpm_fail(DPM_ERR_ARGUMENT, "a split needs a box for each rank");
    DPM_TRY(allocate_split(axes, axis_count, size, split));
    memcpy((*split)->boxes, boxes, (size_t)size * (size_t)axis_count * sizeof *boxes);
    seal(*split);
    int status = dpm_check_tiling(*split);
    if (status != DPM_OK)
        dpm_split_free(split);
    return status;
}

/* ---- Choosing a grid. Halos have no say, so that arrays of one shape are split alike. ---- */

typedef struct {
    const dpm_split *split;
    const int *given;
    int trial[DPM_MOST_AXES], best[DPM_MOST_AXES];
    double most_filled, least_cut;
} grid_search;

/* The best grid has the fewest empty boxes, and then the least area between boxes. */
static void judge(grid_search *search)
{
    double filled = 1, cut = 0;
    for (int axis = 0; axis < search->split->axis_count; axis++) {
        double length = fmax((double)search->split->axes[axis].length, 1);
        double parts = fmin(search->trial[axis], length);
        filled *= parts;
        cut += (parts - 1) / length;
    }
    if (filled > search->most_filled ||
        (filled == search->most_filled && cut < search->least_cut * (1 - 1e-12))) {
        memcpy(search->best, search->trial, sizeof search->best);
        search->most_filled = filled;
        search->least_cut = cut;
    }
}

/* Larger numbers come first, so that a tie splits the earlier axis, whose blocks are contiguous. */
// NOLINTNEXTLINE(misc-no-recursion): one level for each axis
static void try_grids(grid_search *search, int axis, int ranks)
{
    if (axis == search->split->axis_count) {
        if (ranks == 1)
            judge(search);
        return;
    }
    int given = search->given[axis];
    for (int parts = given ? given : ranks; parts >= (given ? given : 1); parts--) {
        if (parts > 0 && ranks % parts == 0) {
            search->trial[axis] = parts;
            try_grids(search, axis + 1, ranks / parts);
        }
    }
}

int dpm_split_grid(const dpm_axis *axes, int axis_count, int *grid, int size, dpm_split **split)
{
    *split = NULL;
    DPM_TRY(allocate_split(axes, axis_count, size, split));
    grid_search search = {.split = *split, .given = grid};
    if (grid)
        try_grids(&search, 0, size);
    if (!grid || search.most_filled == 0) {
        dpm_split_free(split);
        return dpm_fail(DPM_ERR_ARGUMENT, "no grid of %d ranks has the numbers that were given",
                        size);
    }
    memcpy(grid, search.best, (size_t)axis_count * sizeof *grid);
    for (int rank = 0; rank < size; rank++) {
        dpm_range *box = (*split)->boxes + (size_t)rank * (size_t)axis_count;
        for (int axis = axis_count - 1, rest = rank; axis >= 0; rest /= grid[axis--])
            box[axis] = dpm_block(axes[axis].length, grid[axis], rest % grid[axis]);
    }
    seal(*split);
    return DPM_OK;
}

const dpm_range *dpm_split_box(const dpm_split *split, int rank)
{
    return split && rank >= 0 && rank < split->size ? dpm_box_of(split, rank) : NULL;
}

void dpm_split_free(dpm_split **split)
{
    free(*split);
    *split = NULL;
}

int dpm_check_part(const dpm_part *part, size_t item_bytes, int size, int rank, int code)
{
    const dpm_split *split = part->split;
    if (!split || split->size != size)
        return dpm_fail(DPM_ERR_ARGUMENT, "an array needs a split among %d ranks, not %d", size,
                        split ? split->size : 0);
    if (padded_volume(split->axes, split->axis_count) * (double)item_bytes > most_bytes)
        return dpm_fail(DPM_ERR_ARGUMENT, "an array has more bytes than can be addressed");
    if (part->data || rank < 0 || item_bytes == 0 || dpm_is_empty(split, rank))
        return DPM_OK;
    if (code == DPM_ERR_MEMORY)
        return dpm_fail(code, "rank %d has no room for its part of an array", rank);
    return dpm_fail(code, "rank %d holds a part of an array, but gave no block", rank);
}
