/* Ranks that disagree on sizes all get an error, and the sanitizers see no stray write. */
#include "check.h"

enum { LENGTH = 16, ROW_BYTES = 40, VARIANTS = 5 };
static const dpm_layout usual = {.outer = 2, .length = LENGTH, .row_bytes = ROW_BYTES, .halo = 1};
static const char *const fields[VARIANTS] = {"outer", "length", "row_bytes", "halo", "periodic"};

static dpm_layout vary(int field, int is_odd)
{
    dpm_layout layout = usual;
    layout.outer += (size_t)(is_odd && field == 0);
    layout.length += is_odd && field == 1 ? LENGTH : 0;
    layout.row_bytes += is_odd && field == 2 ? 1000 : 0;
    layout.halo += is_odd && field == 3;
    layout.periodic = is_odd && field == 4;
    return layout;
}

/* No larger than this rank's own layout needs. */
static void *new_block(const dpm_layout *layout, int size, int rank)
{
    dpm_range rows = dpm_block(layout->length, size, rank);
    size_t stored = (size_t)(rows.stop - rows.start) + 2 * (size_t)layout->halo;
    return rank < 0 ? NULL : calloc(layout->outer * stored, layout->row_bytes);
}

typedef struct {
    size_t row_bytes;
    void *data;
} room;

static void *allocate(void *context, size_t count)
{
    room *made = context;
    free(made->data);
    return made->data = malloc(count * made->row_bytes + 1);
}

static dpm_job *new_job(int size)
{
    dpm_job *job = NULL;
    OK(dpm_job_create(MPI_COMM_WORLD, size, DPM_LEAVERS_PARK, 0, &job));
    return job;
}

static void move(int rank, int old_size, int size, int is_odd)
{
    int due = 0;
    dpm_job *job = new_job(old_size);
    if (dpm_job_state(job) == DPM_ACTIVE) {
        OK(dpm_job_resize(job, size, 1));
        OK(dpm_job_step(job, &due));
        OK(dpm_job_change(job));
    } else {
        OK(dpm_job_wait(job, -1));
    }
    for (int field = 0; field <= VARIANTS; field++) {
        dpm_layout layout = vary(field, is_odd);
        void *old = new_block(&layout, old_size, rank < old_size ? rank : -1);
        void *new = new_block(&layout, size, dpm_job_rank(job));
        if (field < VARIANTS)
            FAILS(dpm_job_move(job, &layout, old, new), DPM_ERR_ARGUMENT, fields[field]);
        else
            OK(dpm_job_move(job, &layout, old, new));
        free(old);
        free(new);
    }
    room dealt = {.row_bytes = is_odd ? 1000 : 4};
    void *rows = calloc(LENGTH, dealt.row_bytes);
    FAILS(dpm_job_move_rows(job, rows, LENGTH, dealt.row_bytes, allocate, &dealt), DPM_ERR_ARGUMENT,
          "row_bytes is 4 on one, but 1000 on another");
    FAILS(dpm_job_move_rows(job, is_odd ? NULL : rows, 1, 4, allocate, &dealt), DPM_ERR_ARGUMENT,
          "no rows");
    FAILS(dpm_job_broadcast(job, rows, LENGTH * dealt.row_bytes), DPM_ERR_ARGUMENT, "size is 64");
    FAILS(dpm_job_broadcast(job, is_odd ? NULL : rows, 4), DPM_ERR_ARGUMENT, "no buffer");
    FAILS(is_odd ? dpm_job_broadcast(job, rows, 4)
                 : dpm_job_move_rows(job, rows, 1, 4, allocate, &dealt),
          DPM_ERR_USAGE, "different call");
    CHECK(dealt.data == NULL);
    free(rows);
    OK(dpm_job_commit(job, NULL));
    OK(dpm_job_close(&job));
}

static void halo_and_gather(int rank, int size, int is_odd)
{
    dpm_job *job = new_job(0);
    for (int field = 0; field < VARIANTS; field++) {
        dpm_layout layout = vary(field, is_odd);
        void *block = new_block(&layout, size, rank), *whole = new_block(&layout, 1, 0);
        FAILS(dpm_job_update_halo(job, &layout, block, 0), DPM_ERR_ARGUMENT, ", but rank");
        FAILS(dpm_job_gather(job, &layout, block, whole, 0), DPM_ERR_ARGUMENT, ", but rank");
        free(block);
        free(whole);
    }
    void *block = new_block(&usual, size, rank), *whole = new_block(&usual, 1, 0);
    dpm_layout huge = {SIZE_MAX / 2, LENGTH, ROW_BYTES, 1, 0};
    FAILS(dpm_job_update_halo(job, &huge, block, 0), DPM_ERR_ARGUMENT, "more bytes");
    FAILS(dpm_job_update_halo(job, is_odd ? NULL : &usual, block, 0), DPM_ERR_ARGUMENT, "layout");
    FAILS(dpm_job_update_halo(job, &usual, is_odd ? NULL : block, 0), DPM_ERR_ARGUMENT, "no block");
    FAILS(dpm_job_gather(job, &usual, is_odd ? NULL : block, whole, 0), DPM_ERR_ARGUMENT,
          "no block");
    for (unsigned key = 0; key < 5000; key++) /* more than there are tags for */
        OK(dpm_job_update_halo(job, &usual, block, key));
    free(block);
    free(whole);
    OK(dpm_job_close(&job));
}

/* After all have updated with one layout, and with the other too if it `is_known`. */
static void later_halo(int rank, int size, int is_odd, int is_known, int has_steps)
{
    dpm_job *job = new_job(0);
    dpm_layout wide = vary(2, 1);
    void *narrow_block = new_block(&usual, size, rank), *wide_block = new_block(&wide, size, rank);
    OK(dpm_job_update_halo(job, &usual, narrow_block, 0));
    if (is_known)
        OK(dpm_job_update_halo(job, &wide, wide_block, 0));
    int status = DPM_OK, due = 0;
    if (has_steps)
        OK(dpm_job_step(job, &due));
    while (status == DPM_OK)
        status = is_odd ? dpm_job_update_halo(job, &wide, wide_block, 0)
                        : dpm_job_update_halo(job, &usual, narrow_block, 0);
    FAILS(status, DPM_ERR_USAGE, "out of step");
    FAILS(dpm_job_close(&job), DPM_ERR_USAGE, "out of step");
    free(narrow_block);
    free(wide_block);
}

static void halo_by_notice(int rank, int size)
{
    dpm_job *job = new_job(0);
    void *block = new_block(&usual, size, rank);
    OK(dpm_job_update_halo(job, &usual, block, 0));
    if (rank == 0)
        OK(dpm_job_evict(job, size - 1));
    for (int changed = rank == 0; !changed;)
        OK(dpm_job_poll(job, &changed));
    free(block);
    OK(dpm_job_close(&job));
}

static void migrate(int rank, int size, int is_odd)
{
    room made = {.row_bytes = is_odd ? 5000 : 4};
    void *row = calloc(1, made.row_bytes);
    for (int shift = 0; shift < 2; shift++)
        FAILS(dpm_migrate(MPI_COMM_WORLD, row, 1, made.row_bytes, &(int64_t){(rank + shift) % size},
                          allocate, &made),
              DPM_ERR_ARGUMENT, "differ");
    free(row);
    free(made.data);
}

static void too_many(void)
{
    enum { MANY = 1000000 };
    const char *const command[] = {"no-such-program", NULL};
    dpm_job *job = new_job(0);
    if (dpm_job_rank(job) == 0) {
        FAILS(dpm_job_spawn(job, command, MANY, NULL), DPM_ERR_ARGUMENT, "DPM_MAX_SIZE");
        FAILS(dpm_job_set_command(job, command, MANY), DPM_ERR_ARGUMENT, "DPM_MAX_SIZE");
    }
    FAILS(dpm_job_resize(job, MANY, 1), DPM_ERR_ARGUMENT, "DPM_MAX_SIZE");
    FAILS(dpm_job_grow(job, MANY, "localhost", 0), DPM_ERR_ARGUMENT, "DPM_MAX_SIZE");
    OK(dpm_job_close(&job));
}

int main(int argc, char **argv)
{
    int rank, size;
    OK(dpm_init(&argc, &argv));
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int odd = 0; odd < size; odd += size - 1) {
        move(rank, 1, size, rank == odd);
        move(rank, size, 1, rank == odd);
        later_halo(rank, size, rank == odd, 0, odd > 0);
        later_halo(rank, size, rank == odd, 1, odd > 0);
        migrate(rank, size, rank == odd);
    }
    halo_and_gather(rank, size, rank == 1);
    halo_by_notice(rank, size);
    too_many();
    return finish();
}
