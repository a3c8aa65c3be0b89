/* Moving and gathering data. Both are a redistribution from the rows that each rank holds to the
 * rows that it wants. Cost: one round, one message for each pair of ranks whose rows overlap, and
 * no buffer beyond the source and the target. */
#include "base/alike.h"
#include "base/error.h"
#include "data/blocks.h"

#include <stdlib.h>
#include <string.h>

static dpm_range overlap(dpm_range a, dpm_range b)
{
    dpm_range both = {a.start > b.start ? a.start : b.start, a.stop < b.stop ? a.stop : b.stop};
    return both.start < both.stop ? both : (dpm_range){0, 0};
}

/* Adds to *bytes_moved what went between ranks, in all. Collective. */
static int redistribute(MPI_Comm comm, const dpm_layout *layout, const dpm_range *held,
                        dpm_part source, const dpm_range *wanted, dpm_part target,
                        uint64_t *bytes_moved)
{
    int rank, size, status = DPM_OK;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    dpm_requests requests = {0};
    for (int peer = 0; peer < size && status == DPM_OK; peer++) {
        size_t arriving =
            dpm_row_count(wanted[peer]) - dpm_row_count(overlap(held[peer], wanted[peer]));
        *bytes_moved += arriving * layout->outer * layout->row_bytes;
        if (peer == rank)
            continue;
        dpm_region in = dpm_region_of(layout, target, overlap(held[peer], wanted[rank]));
        dpm_region out = dpm_region_of(layout, source, overlap(held[rank], wanted[peer]));
        status = dpm_post(&requests, DPM_RECEIVE, in, peer, DPM_TAG_ROWS, comm);
        if (status == DPM_OK)
            status = dpm_post(&requests, DPM_SEND, out, peer, DPM_TAG_ROWS, comm);
    }
    if (status == DPM_OK) {
        dpm_range kept = overlap(held[rank], wanted[rank]);
        dpm_region from = dpm_region_of(layout, source, kept),
                   to = dpm_region_of(layout, target, kept);
        for (size_t run = 0; run < from.runs; run++)
            memcpy(to.data + run * to.stride, from.data + run * from.stride, from.run_bytes);
        status = dpm_requests_finish(&requests);
    }
    dpm_requests_free(&requests);
    return status;
}

static int require_room(const dpm_layout *layout, dpm_part part, int rank)
{
    if (part.data || !dpm_has_bytes(layout, part.stored))
        return DPM_OK;
    return dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for its part of an array", rank);
}

int dpm_move_bytes(const dpm_move *move, void *data, size_t size)
{
    const char *call = "dpm_job_broadcast";
    int problem = data || size == 0
                      ? DPM_OK
                      : dpm_fail(DPM_ERR_ARGUMENT, "a process gave %s no buffer", call);
    DPM_TRY(dpm_require_alike(move->comm, problem, &(dpm_signature){call, {{"size", size}}}));
    return dpm_broadcast(data, size, 0, move->comm);
}

static int refill_halo(MPI_Comm comm, const dpm_layout *layout, void *block)
{
    dpm_requests requests = {0};
    int status = dpm_post_halo(&requests, &requests, comm, DPM_TAG_REFILL, layout, block);
    if (status == DPM_OK)
        status = dpm_requests_finish(&requests);
    dpm_requests_free(&requests);
    return status;
}

int dpm_move_blocks(dpm_move *move, const dpm_layout *layout, const void *old_block,
                    void *new_block)
{
    int rank, problem = dpm_check_layout(layout, move->new_size);
    MPI_Comm_rank(move->comm, &rank);
    dpm_part source = {0}, target = {0};
    if (problem == DPM_OK && rank < move->old_size)
        source = dpm_padded_part(layout, old_block, move->old_size, rank);
    if (problem == DPM_OK && move->new_rank >= 0)
        target = dpm_padded_part(layout, new_block, move->new_size, move->new_rank);
    if (problem == DPM_OK)
        problem = require_room(layout, target, move->new_rank);
    if (problem == DPM_OK && require_room(layout, source, rank) != DPM_OK)
        problem = dpm_fail(DPM_ERR_ARGUMENT, "the old rank %d gave no block to move", rank);
    dpm_layout given = layout ? *layout : (dpm_layout){0};
    dpm_signature signature = {"dpm_job_move",
                               {{"outer", given.outer},
                                {"length", (uint64_t)given.length},
                                {"row_bytes", given.row_bytes},
                                {"halo", (uint64_t)given.halo},
                                {"periodic", dpm_wraps(&given)}}};
    DPM_TRY(dpm_require_alike(move->comm, problem, &signature));
    DPM_TRY(problem);

    dpm_range *held = calloc(2 * (size_t)move->size, sizeof *held);
    if (!held)
        return dpm_no_memory();
    dpm_range *wanted = held + move->size;
    for (int i = 0; i < move->size; i++) {
        if (i < move->old_size)
            held[i] = dpm_lasting_rows(layout, move->old_size, i);
        if (move->new_ranks[i] >= 0)
            wanted[i] = dpm_lasting_rows(layout, move->new_size, move->new_ranks[i]);
    }
    int status = redistribute(move->comm, layout, held, source, wanted, target, &move->bytes_moved);
    free(held);
    DPM_TRY(status);
    return move->new_rank >= 0 ? refill_halo(move->new_comm, layout, new_block) : DPM_OK;
}

/* Turn each rank's count into the rows that it holds and the rows that it gets. */
static int deal(dpm_move *move, size_t count, dpm_range *held, dpm_range *wanted)
{
    dpm_range own = {0, (int64_t)count};
    DPM_TRY(DPM_MPI(MPI_Allgather(&own, 2, MPI_INT64_T, held, 2, MPI_INT64_T, move->comm)));
    int64_t total = 0;
    for (int i = 0; i < move->size; total = held[i++].stop)
        held[i] = (dpm_range){total, total + held[i].stop};
    for (int i = 0; i < move->size; i++)
        wanted[i] = dpm_block(total, move->new_size, move->new_ranks[i]);
    return DPM_OK;
}

int dpm_move_rows(dpm_move *move, const void *rows, size_t count, size_t row_bytes,
                  dpm_allocator allocate, void *context)
{
    const char *call = "dpm_job_move_rows";
    int problem = DPM_OK;
    if ((!rows && count > 0 && row_bytes > 0) || (!allocate && move->new_rank >= 0))
        problem = dpm_fail(DPM_ERR_ARGUMENT, "a process gave %s no rows or no allocator", call);
    DPM_TRY(
        dpm_require_alike(move->comm, problem, &(dpm_signature){call, {{"row_bytes", row_bytes}}}));
    DPM_TRY(problem);
    dpm_range *held = calloc(2 * (size_t)move->size, sizeof *held);
    if (!held)
        return dpm_no_memory();
    dpm_range *wanted = held + move->size;
    int rank, status = deal(move, count, held, wanted);
    MPI_Comm_rank(move->comm, &rank);
    dpm_layout layout = {.outer = 1, .row_bytes = row_bytes};
    dpm_part source = {(char *)rows, held[rank]}, target = {NULL, wanted[rank]};
    if (status == DPM_OK && allocate && move->new_rank >= 0)
        target.data = allocate(context, dpm_row_count(target.stored));
    if (status == DPM_OK)
        status = dpm_share_error(move->comm, require_room(&layout, target, move->new_rank));
    if (status == DPM_OK)
        status =
            redistribute(move->comm, &layout, held, source, wanted, target, &move->bytes_moved);
    free(held);
    return status;
}

int dpm_check_gather(const dpm_layout *layout, const void *block, void *whole, int size, int rank,
                     int root)
{
    DPM_TRY(dpm_check_block(layout, block, size, rank));
    return require_room(layout, (dpm_part){whole, {0, rank == root ? layout->length : 0}}, root);
}

int dpm_gather(MPI_Comm comm, const dpm_layout *layout, const void *block, void *whole, int root)
{
    int rank, size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    dpm_range *held = calloc(2 * (size_t)size, sizeof *held);
    if (!held)
        return dpm_no_memory();
    dpm_range *wanted = held + size;
    for (int peer = 0; peer < size; peer++)
        held[peer] = dpm_block(layout->length, size, peer);
    wanted[root].stop = layout->length;
    int status = redistribute(comm, layout, held, dpm_padded_part(layout, block, size, rank),
                              wanted, (dpm_part){whole, wanted[rank]}, &(uint64_t){0});
    free(held);
    return status;
}
