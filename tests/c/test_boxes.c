/* Moving random arrays between random splits, with and without a job, and updating their halos. */
#include "boxes.h"

enum { MOST_ARRAYS = 5 };

/* Several arrays, of which only the seed travels to a joiner. */
typedef struct {
    int count;
    block blocks[MOST_ARRAYS];
} group;

static group draw_group(unsigned shape_seed, unsigned split_seed, int size, int rank)
{
    group made = {.count = draw(&shape_seed, MOST_ARRAYS + 1)};
    for (int i = 0; i < made.count; i++)
        made.blocks[i] = draw_block(split_seed * 31 + (unsigned)i * 104729U,
                                    draw_shape(&shape_seed), size, rank);
    return made;
}

/* Without a job, the move is among all ranks. */
static void move(dpm_job *job, group from, group to)
{
    dpm_array arrays[MOST_ARRAYS];
    for (int i = 0; i < from.count; i++) {
        fill(&from.blocks[i]);
        arrays[i] = (dpm_array){from.blocks[i].whole.item_bytes, part_of(&from.blocks[i]),
                                part_of(&to.blocks[i])};
    }
    OK(job ? dpm_job_move_arrays(job, arrays, from.count)
           : dpm_redistribute(MPI_COMM_WORLD, arrays, from.count));
    for (int i = 0; i < from.count; i++) {
        CHECK(is_filled_from(&to.blocks[i], &from.blocks[i]));
        CHECK(is_filled_from(&from.blocks[i], NULL));
        free_block(&from.blocks[i]);
        free_block(&to.blocks[i]);
    }
}

/* One key serves many splits, and a split is updated in one memory after another. */
static void update_halos(dpm_job *job, unsigned seed)
{
    int rank = dpm_job_rank(job);
    block part = draw_block(seed, draw_shape(&(unsigned){seed + 1}), dpm_job_size(job), rank);
    for (unsigned turn = 0; turn < 4; turn++) {
        if (part.box)
            draw_memory(seed + turn / 2 + 100U * (unsigned)rank, &part);
        part.whole.salt++;
        fill(&part);
        dpm_part own = part_of(&part);
        OK(dpm_job_update_box_halo(job, &own, part.whole.item_bytes, 0));
        CHECK(is_filled_from(&part, &part));
    }
    free_block(&part);
}

/* Any rank may leave, so that those behind it get new ranks. */
static void wander(unsigned seed, int most)
{
    enum { STEPS = 10 };
    struct {
        unsigned step, seed;
        int size;
    } now = {0, seed, 1};
    int old_rank = -1, due = 0;
    dpm_job *job = NULL;
    OK(dpm_job_create(MPI_COMM_WORLD, 1, DPM_LEAVERS_PARK, 0, &job));
    while (now.step < STEPS && dpm_job_state(job) != DPM_ENDED) {
        int rank = dpm_job_rank(job), size = dpm_job_size(job);
        if (dpm_job_state(job) == DPM_PARKED) {
            old_rank = -1;
            OK(dpm_job_wait(job, -1));
        } else if (dpm_job_state(job) == DPM_MOVING) {
            OK(dpm_job_broadcast(job, &now, sizeof now));
            CHECK(dpm_job_old_size(job) == now.size);
            move(job, draw_group(now.seed, now.seed + 1, now.size, old_rank),
                 draw_group(now.seed, now.seed + 2, size, rank));
            OK(dpm_job_commit(job, NULL));
        } else {
            update_halos(job, now.seed);
            int leaver = draw(&now.seed, size), wanted = 1 + draw(&now.seed, most);
            old_rank = rank;
            now.size = size;
            if (++now.step == STEPS)
                break;
            OK(wanted < size ? dpm_job_remove(job, &leaver, 1) : dpm_job_resize(job, wanted, 1));
            OK(dpm_job_step(job, &due));
            if (due)
                OK(dpm_job_change(job));
        }
    }
    OK(dpm_job_close(&job));
}

/* ---- Refusals: one rank's arguments are odd, and all ranks get the error. ---- */

static block slabs(int64_t length, int halo, int size, int rank)
{
    block part = {.whole = {2, {length, 3}, 8, 0}, .axes = {{length, halo, 1}, {3, 0, 0}}};
    OK(dpm_split_grid(part.axes, 2, (int[]){0, 1}, size, &part.split));
    part.box = dpm_split_box(part.split, rank);
    if (part.box)
        draw_memory(1, &part);
    return part;
}

static int try_move(dpm_job *job, const dpm_array *arrays, int count)
{
    return job ? dpm_job_move_arrays(job, arrays, count)
               : dpm_redistribute(MPI_COMM_WORLD, arrays, count);
}

static void refuse_moves(dpm_job *job, int rank, int size, bool is_odd)
{
    enum { LENGTH = 40 };
    int old_size = job ? dpm_job_old_size(job) : size;
    block from = slabs(LENGTH, 0, old_size, rank), to = slabs(LENGTH, 1, size, rank);
    block wider = slabs(LENGTH, 2, size, rank), longer = slabs(LENGTH + 1, 1, size, rank);
    block more = slabs(LENGTH, 1, size + 1, rank);
    fill(&from);
    dpm_array usual = {8, part_of(&from), part_of(&to)};
    const struct {
        dpm_array odd;
        int code;
        const char *words;
    } cases[] = {
        {{4, usual.from, usual.to}, DPM_ERR_ARGUMENT, "item sizes"},
        {{SIZE_MAX / 2, usual.from, usual.to}, DPM_ERR_ARGUMENT, "addressed"},
        {{8, usual.from, part_of(&wider)}, DPM_ERR_ARGUMENT, "their splits"},
        {{8, usual.from, part_of(&longer)}, DPM_ERR_ARGUMENT, "different shapes"},
        {{8, usual.from, part_of(&more)}, DPM_ERR_ARGUMENT, "a split among"},
        {{8, {0}, usual.to}, DPM_ERR_ARGUMENT, "a split among"},
        {{8, {.split = from.split}, usual.to}, DPM_ERR_ARGUMENT, "no block"},
        {{8, usual.from, {.split = to.split}}, DPM_ERR_MEMORY, "no room"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        FAILS(try_move(job, (dpm_array[]){usual, is_odd ? cases[i].odd : usual}, 2), cases[i].code,
              cases[i].words);
    FAILS(try_move(job, &usual, !is_odd), DPM_ERR_ARGUMENT, "their number");
    FAILS(try_move(job, &usual, is_odd ? -1 : 1), DPM_ERR_ARGUMENT, "no list");
    FAILS(try_move(job, is_odd ? NULL : &usual, 1), DPM_ERR_ARGUMENT, "no list");
    CHECK(is_untouched(&to) && is_untouched(&wider) && is_untouched(&longer));
    OK(try_move(job, NULL, 0));
    OK(try_move(job, &usual, 1));
    CHECK(is_filled_from(&to, &from));
    block *all[] = {&from, &to, &wider, &longer, &more};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        free_block(all[i]);
}

/* Different keys come last, because they stop the job. */
static void refuse_halos(dpm_job *job, int rank, int size, bool is_odd)
{
    block part = slabs(40, 1, size, rank), wider = slabs(40, 2, size, rank);
    dpm_part usual = part_of(&part), odd = part_of(&wider), no_block = {.split = part.split};
    FAILS(dpm_job_update_box_halo(job, is_odd ? &odd : &usual, 8, 0), DPM_ERR_ARGUMENT, "halo");
    FAILS(dpm_job_update_box_halo(job, &usual, is_odd ? 4 : 8, 0), DPM_ERR_ARGUMENT, "of 4 bytes");
    FAILS(dpm_job_update_box_halo(job, is_odd ? &no_block : &usual, 8, 0), DPM_ERR_ARGUMENT,
          "no block");
    FAILS(dpm_job_update_box_halo(job, is_odd ? NULL : &usual, 8, 0), DPM_ERR_ARGUMENT,
          "a split among");
    CHECK(is_untouched(&part) && is_untouched(&wider));
    fill(&part);
    OK(dpm_job_update_box_halo(job, &usual, 8, 0));
    CHECK(is_filled_from(&part, &part));
    FAILS(dpm_job_update_box_halo(job, &usual, 8, 1 + is_odd), DPM_ERR_USAGE, "out of step");
    FAILS(dpm_job_close(&job), DPM_ERR_USAGE, "out of step");
    free_block(&part);
    free_block(&wider);
}

static void refuse_in_job(int rank, int size)
{
    int due = 0;
    dpm_job *job = NULL;
    OK(dpm_job_create(MPI_COMM_WORLD, 1, DPM_LEAVERS_PARK, 0, &job));
    if (rank == 0) {
        FAILS(dpm_job_move_arrays(job, NULL, 0), DPM_ERR_USAGE, "middle of a change");
        OK(dpm_job_resize(job, size, 1));
        OK(dpm_job_step(job, &due));
        OK(dpm_job_change(job));
    } else {
        OK(dpm_job_wait(job, -1));
    }
    refuse_moves(job, rank, size, rank == 0);
    OK(dpm_job_commit(job, NULL));
    refuse_halos(job, rank, size, rank == size - 1);
}

/* A receive that takes any message of the program's must not get one of dpm's. */
static void redistribute(int rank, int size)
{
    int own = -1;
    MPI_Request request;
    MPI_Irecv(&own, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
    for (unsigned seed = 0; seed < 200; seed++)
        move(NULL, draw_group(seed, 2 * seed, size, rank),
             draw_group(seed, 2 * seed + 1, size, rank));
    MPI_Send(&rank, 1, MPI_INT, rank, 0, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(own == rank);
    FAILS(dpm_redistribute(MPI_COMM_NULL, NULL, 0), DPM_ERR_ARGUMENT, "null");
}

int main(int argc, char **argv)
{
    int rank, size;
    OK(dpm_init(&argc, &argv));
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    CHECK(size <= MOST_RANKS);
    redistribute(rank, size);
    for (unsigned seed = 0; seed < 20; seed++)
        wander(seed, size);
    refuse_moves(NULL, rank, size, rank == size - 1);
    refuse_in_job(rank, size);
    return finish();
}
