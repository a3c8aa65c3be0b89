/* Changes by steps, among launch processes: random layouts, rows, and errors. */
#include "check.h"

static unsigned char cell(size_t outer, int64_t row, size_t byte)
{
    return (unsigned char)(1 + (outer * 31 + (size_t)(row + 100) * 7 + byte) % 250);
}

typedef enum { FILL, VERIFY } action;

/* Ghost rows follow the same formula, wrapped if the array is periodic. */
static unsigned char *visit(dpm_job *job, const dpm_layout *layout, unsigned char *block,
                            action what)
{
    dpm_range rows = dpm_block(layout->length, dpm_job_size(job), dpm_job_rank(job));
    unsigned char *at = block;
    for (size_t outer = 0; rows.stop > rows.start && outer < layout->outer; outer++) {
        for (int64_t row = rows.start - layout->halo; row < rows.stop + layout->halo; row++) {
            int64_t source = layout->periodic ? (row + layout->length) % layout->length : row;
            for (size_t byte = 0; byte < layout->row_bytes; byte++, at++) {
                if (what == FILL)
                    *at = cell(outer, source, byte);
                CHECK(*at == cell(outer, source, byte));
            }
        }
    }
    return block;
}

static unsigned char *new_block(dpm_job *job, const dpm_layout *layout)
{
    dpm_range rows = dpm_block(layout->length, dpm_job_size(job), dpm_job_rank(job));
    size_t stored = (size_t)(rows.stop - rows.start + 2 * layout->halo);
    return dpm_job_rank(job) < 0 ? NULL : malloc(layout->outer * stored * layout->row_bytes);
}

typedef struct {
    int *items;
    size_t count;
} list;

static void *allocate(void *context, size_t count)
{
    list *made = context;
    made->count = count;
    return made->items = malloc(count * sizeof(int));
}

static void move(dpm_job *job, const dpm_layout *layout, unsigned char **block, list *rows)
{
    list dealt = {0};
    unsigned char *moved = new_block(job, layout);
    FAILS(dpm_job_move(job, layout, *block, NULL), DPM_ERR_MEMORY, "no room");
    OK(dpm_job_move(job, layout, *block, moved));
    OK(dpm_job_move_rows(job, rows->items, rows->count, sizeof(int), allocate, &dealt));
    OK(dpm_job_commit(job, NULL));
    free(*block);
    free(rows->items);
    *block = moved;
    *rows = dealt;
}

static void wander(unsigned seed, int most)
{
    enum { ROWS = 101, STEPS = 8 };
    dpm_layout layout = {.outer = 1 + (size_t)draw(&seed, 5), .length = 1 + draw(&seed, 20)};
    layout.row_bytes = 1 + (size_t)draw(&seed, 100);
    layout.halo = draw(&seed, 1 + (int)(layout.length / most));
    layout.periodic = draw(&seed, 2);
    dpm_job *job = NULL;
    OK(dpm_job_create(MPI_COMM_WORLD, 1, DPM_LEAVERS_AUTO, 0, &job));
    unsigned char *block = visit(job, &layout, new_block(job, &layout), FILL);
    list rows = {0};
    if (dpm_job_rank(job) == 0)
        allocate(&rows, ROWS);
    for (size_t i = 0; i < rows.count; i++)
        rows.items[i] = (int)i;

    struct {
        unsigned step, seed;
    } now = {0, seed};
    while (now.step < STEPS && dpm_job_state(job) != DPM_ENDED) {
        int due = 0;
        if (dpm_job_state(job) == DPM_PARKED) {
            OK(dpm_job_wait(job, -1));
        } else if (dpm_job_state(job) == DPM_MOVING) {
            OK(dpm_job_broadcast(job, &now, sizeof now));
            move(job, &layout, &block, &rows);
        } else {
            visit(job, &layout, block, VERIFY);
            dpm_range dealt = dpm_block(ROWS, dpm_job_size(job), dpm_job_rank(job));
            CHECK((int64_t)rows.count == dealt.stop - dealt.start);
            for (size_t i = 0; i < rows.count; i++)
                CHECK(rows.items[i] == dealt.start + (int64_t)i);
            int rank = draw(&now.seed, dpm_job_size(job)), size = 1 + draw(&now.seed, most);
            if (++now.step == STEPS)
                break;
            OK(size < dpm_job_size(job) ? dpm_job_remove(job, &rank, 1)
                                        : dpm_job_resize(job, size, 1));
            OK(dpm_job_step(job, &due));
            OK(due ? dpm_job_change(job) : dpm_job_update_halo(job, &layout, block, 0));
        }
    }
    free(block);
    free(rows.items);
    OK(dpm_job_close(&job));
    CHECK(job == NULL);
}

static void misuse(int rank, int size)
{
    dpm_job *job = NULL;
    int flag = 0;
    FAILS(dpm_job_create(MPI_COMM_NULL, 0, DPM_LEAVERS_AUTO, 0, &job), DPM_ERR_ARGUMENT, "null");
    FAILS(dpm_job_create(MPI_COMM_WORLD, size + 1, DPM_LEAVERS_AUTO, 0, &job), DPM_ERR_ARGUMENT,
          "cannot start");
    FAILS(dpm_job_create(MPI_COMM_WORLD, rank, DPM_LEAVERS_AUTO, 0, &job), DPM_ERR_ARGUMENT,
          "different");
    FAILS(dpm_job_join(&job), DPM_ERR_USAGE, "not spawned");
    FAILS(dpm_job_step(job, &flag), DPM_ERR_USAGE, "open job");
    OK(dpm_job_create(MPI_COMM_WORLD, 0, DPM_LEAVERS_AUTO, 0, &job));
    FAILS(dpm_job_change(job), DPM_ERR_USAGE, "no change is due");
    FAILS(dpm_job_commit(job, NULL), DPM_ERR_USAGE, "middle of a change");
    FAILS(dpm_job_grow(job, 1, NULL, 1), DPM_ERR_SPAWN, "no command");
    FAILS(dpm_job_poll(job, &flag), DPM_ERR_USAGE, "by steps");

    /* One member fails while the others wait for its halo. */
    static char block[3 * 100000];
    dpm_layout layout = {1, size, 100000, 1, 1};
    int status = rank == 1 ? dpm_job_fail(job, "no luck") : DPM_OK;
    while (rank != 1 && status == DPM_OK)
        status = dpm_job_update_halo(job, &layout, block, 0);
    CHECK(status == (rank == 1 ? DPM_OK : DPM_ERR_MEMBER));
    FAILS(dpm_job_close(&job), DPM_ERR_MEMBER, "rank 1 failed: no luck");
}

int main(int argc, char **argv)
{
    int rank, size;
    dpm_job *job = NULL;
    FAILS(dpm_job_create(MPI_COMM_WORLD, 0, DPM_LEAVERS_AUTO, 0, &job), DPM_ERR_USAGE,
          "not initialised");
    OK(dpm_init(&argc, &argv));
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (unsigned seed = 0; seed < 60; seed++)
        wander(seed, size);
    misuse(rank, size);
    return finish();
}
