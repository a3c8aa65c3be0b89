/* Dealing out rows of varying number, by count or by weight. They then move as a 1-D array. */
#include "base/alike.h"
#include "base/error.h"
#include "data/private.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    int64_t count;
    double weight;
} share;

/* A row goes to the taker whose part of the total weight has the row's middle. */
static void count_by_weight(const double *weights, size_t count, double before, double total,
                            int takers, dpm_range *dealt)
{
    for (size_t row = 0; row < count; row++) {
        double weight = weights ? weights[row] : 0;
        dealt[(int)fmin((before + weight / 2) / total * takers, takers - 1)].stop++;
        before += weight;
    }
}

int dpm_deal(MPI_Comm comm, size_t count, const double *weights, int takers, dpm_range *held,
             dpm_range *dealt)
{
    _Static_assert(sizeof(share) == sizeof(dpm_range), "the shares arrive in `held`");
    dpm_move ranks = dpm_move_within(comm);
    share own = {(int64_t)count, 0};
    for (size_t row = 0; weights && row < count; row++)
        own.weight += weights[row];
    DPM_TRY(DPM_MPI(MPI_Allgather(&own, sizeof own, MPI_BYTE, held, sizeof own, MPI_BYTE, comm)));
    share before = {0}, total = {0};
    for (int rank = 0; rank < ranks.size; rank++) {
        share theirs;
        memcpy(&theirs, &held[rank], sizeof theirs);
        before = rank == ranks.rank ? total : before;
        held[rank] = (dpm_range){total.count, total.count + theirs.count};
        total = (share){held[rank].stop, total.weight + theirs.weight};
    }
    bool is_weighted = total.weight > 0 && isfinite(total.weight);
    for (int taker = 0; taker < takers; taker++)
        dealt[taker] = is_weighted ? (dpm_range){0, 0} : dpm_block(total.count, takers, taker);
    if (!is_weighted)
        return DPM_OK;
    count_by_weight(weights, count, before.weight, total.weight, takers, dealt);
    DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, dealt, 2 * takers, MPI_INT64_T, MPI_SUM, comm)));
    for (int taker = 1; taker < takers; taker++)
        dealt[taker] =
            (dpm_range){dealt[taker - 1].stop, dealt[taker - 1].stop + dealt[taker].stop};
    return DPM_OK;
}

static int move_dealt(dpm_move *move, const dpm_range *held, const dpm_range *dealt,
                      dpm_array array, dpm_allocator allocate, void *context)
{
    dpm_split *from = NULL, *to = NULL;
    dpm_axis axis = {held[move->size - 1].stop, 0, 0};
    int new_rank = dpm_new_rank(move, move->rank);
    int problem = dpm_split_create(&axis, 1, held, move->old_size, &from);
    if (problem == DPM_OK)
        problem = dpm_split_create(&axis, 1, dealt, move->new_size, &to);
    if (problem == DPM_OK && allocate && new_rank >= 0)
        array.to.data = allocate(context, (size_t)(dealt[new_rank].stop - dealt[new_rank].start));
    array.from.split = from;
    array.to.split = to;
    int status = dpm_move_arrays(move, &array, 1, problem);
    dpm_split_free(&from);
    dpm_split_free(&to);
    return status;
}

int dpm_move_rows(dpm_move *move, const void *rows, size_t count, size_t row_bytes,
                  const double *weights, dpm_allocator allocate, void *context)
{
    const char *call = "dpm_job_move_rows";
    dpm_range *held = calloc((size_t)move->size + (size_t)move->new_size, sizeof *held);
    int problem = held ? DPM_OK : dpm_no_memory();
    if ((!rows && count > 0 && row_bytes > 0) || (!allocate && dpm_new_rank(move, move->rank) >= 0))
        problem = dpm_fail(DPM_ERR_ARGUMENT, "a process gave %s no rows or no allocator", call);
    int status =
        dpm_require_alike(move->comm, problem, &(dpm_signature){call, {{"row_bytes", row_bytes}}});
    if (status == DPM_OK && problem == DPM_OK) {
        dpm_array array = {.item_bytes = row_bytes, .from.data = (void *)rows};
        status = dpm_deal(move->comm, count, weights, move->new_size, held, held + move->size);
        if (status == DPM_OK)
            status = move_dealt(move, held, held + move->size, array, allocate, context);
    }
    free(held);
    return status;
}
