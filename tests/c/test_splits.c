/* Making splits, which needs no MPI. */
#include "boxes.h"

static bool has_box(const dpm_split *split, int rank, dpm_range first, dpm_range second)
{
    return memcmp(dpm_split_box(split, rank), (dpm_range[]){first, second}, 2 * sizeof first) == 0;
}

static void own_boxes(void)
{
    const dpm_axis axes[] = {{4, 1, 1}, {6, 0, 0}};
    dpm_range boxes[][2] = {{{0, 4}, {2, 6}}, {{3, 3}, {0, 6}}, {{0, 4}, {0, 2}}};
    dpm_split *split = NULL;
    OK(dpm_split_create(axes, 2, *boxes, 3, &split));
    boxes[0][1].start = 1; /* the split has its own copy */
    CHECK(has_box(split, 0, (dpm_range){0, 4}, (dpm_range){2, 6}));
    CHECK(!dpm_split_box(split, -1) && !dpm_split_box(split, 3) && !dpm_split_box(NULL, 0));
    dpm_split_free(&split);
    CHECK(split == NULL);
    dpm_split_free(&split);

    FAILS(dpm_split_create(axes, 2, *boxes, 3, &split), DPM_ERR_ARGUMENT,
          "ranks 0 and 2 overlap in [0:4, 1:2]");
    boxes[0][1].start = 3;
    FAILS(dpm_split_create(axes, 2, *boxes, 3, &split), DPM_ERR_ARGUMENT,
          "no rank holds [0:4, 2:3]");
    boxes[0][1] = (dpm_range){2, 7};
    FAILS(dpm_split_create(axes, 2, *boxes, 3, &split), DPM_ERR_ARGUMENT, "runs from 0 to 6");
    boxes[0][1] = (dpm_range){6, 2};
    FAILS(dpm_split_create(axes, 2, *boxes, 3, &split), DPM_ERR_ARGUMENT, "box of rank 0");
    boxes[0][1] = (dpm_range){1, 5}; /* the volumes add up */
    FAILS(dpm_split_create(axes, 2, *boxes, 3, &split), DPM_ERR_ARGUMENT, "overlap");
    CHECK(split == NULL);
}

static void bad_arguments(void)
{
    const dpm_axis axis = {4, 0, 0}, huge[] = {{INT64_MAX / 2, 0, 0}, {4, 0, 0}};
    const dpm_range box = {0, 4};
    dpm_split *split = NULL;
    FAILS(dpm_split_create(NULL, 1, &box, 1, &split), DPM_ERR_ARGUMENT, "axes");
    FAILS(dpm_split_create(&axis, 0, &box, 1, &split), DPM_ERR_ARGUMENT, "axes");
    FAILS(dpm_split_create(&axis, DPM_MOST_AXES + 1, &box, 1, &split), DPM_ERR_ARGUMENT, "axes");
    FAILS(dpm_split_create(&axis, 1, &box, 0, &split), DPM_ERR_ARGUMENT, "one rank");
    FAILS(dpm_split_create(&axis, 1, NULL, 1, &split), DPM_ERR_ARGUMENT, "a box for each");
    FAILS(dpm_split_create(&(dpm_axis){4, 5, 0}, 1, &box, 1, &split), DPM_ERR_ARGUMENT, "halo");
    FAILS(dpm_split_create(&(dpm_axis){4, -1, 0}, 1, &box, 1, &split), DPM_ERR_ARGUMENT, "halo");
    FAILS(dpm_split_create(&(dpm_axis){-1, 0, 0}, 1, &box, 1, &split), DPM_ERR_ARGUMENT, "length");
    FAILS(dpm_split_grid(huge, 2, (int[]){0, 0}, 2, &split), DPM_ERR_ARGUMENT, "addressed");
    FAILS(dpm_split_grid(&axis, 1, NULL, 2, &split), DPM_ERR_ARGUMENT, "no grid");
    FAILS(dpm_split_grid(&axis, 1, (int[]){3}, 2, &split), DPM_ERR_ARGUMENT, "no grid");
    FAILS(dpm_split_grid(&axis, 1, (int[]){-2}, 2, &split), DPM_ERR_ARGUMENT, "no grid");
    CHECK(split == NULL);
}

static bool chooses(int64_t rows, int64_t columns, int size, int given, int down, int across)
{
    int grid[] = {given, 0};
    dpm_split *split = NULL;
    OK(dpm_split_grid((dpm_axis[]){{rows, 0, 0}, {columns, 0, 0}}, 2, grid, size, &split));
    bool is_right = grid[0] == down && grid[1] == across;
    for (int rank = 0; rank < size; rank++)
        is_right &= has_box(split, rank, dpm_block(rows, down, rank / across),
                            dpm_block(columns, across, rank % across));
    dpm_split_free(&split);
    return is_right;
}

static void grids(void)
{
    CHECK(chooses(100, 100, 4, 0, 2, 2));
    CHECK(chooses(100, 100, 6, 0, 3, 2));
    CHECK(chooses(10, 1001, 6, 0, 1, 6));
    CHECK(chooses(10, 1001, 6, 2, 2, 3));
    CHECK(chooses(2, 3, 6, 0, 2, 3)); /* so that no box is empty */
    CHECK(chooses(0, 1, 3, 0, 3, 1));
}

static bool covers_each_once(const dpm_range *boxes, int size, int side)
{
    for (int index = 0; index < side * side; index++) {
        int holders = 0;
        for (const dpm_range *box = boxes; box < boxes + 2 * size; box += 2)
            holders += is_within(index / side, box[0].start, box[0].stop) &&
                       is_within(index % side, box[1].start, box[1].stop);
        if (holders != 1)
            return false;
    }
    return true;
}

/* Move some sides of a tiling's boxes, and compare the verdict with a count for each index. */
static void nudge(unsigned seed)
{
    int side = 1 + draw(&seed, 6), size = 1 + draw(&seed, MOST_RANKS);
    dpm_axis axes[] = {{side, 0, 0}, {side, 0, 0}};
    dpm_range boxes[2 * MOST_RANKS];
    dpm_split *split = draw_boxes(&seed, axes, 2, size);
    for (int rank = 0; rank < size; rank++)
        memcpy(boxes + 2 * rank, dpm_split_box(split, rank), 2 * sizeof *boxes);
    dpm_split_free(&split);
    for (int left = 1 + draw(&seed, 2); left > 0; left--) {
        dpm_range *range = &boxes[draw(&seed, 2 * size)];
        range->start = draw(&seed, 1 + (int)range->stop);
    }
    int status = dpm_split_create(axes, 2, boxes, size, &split);
    CHECK(status == (covers_each_once(boxes, size, side) ? DPM_OK : DPM_ERR_ARGUMENT));
    dpm_split_free(&split);
}

int main(void)
{
    own_boxes();
    bad_arguments();
    grids();
    for (unsigned seed = 0; seed < 5000; seed++)
        nudge(seed);
    puts("passed");
    return 0;
}
