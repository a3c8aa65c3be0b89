/* A job's data: moving it at a change, and gathering it. */
#include "base/alike.h"
#include "data/blocks.h"
#include "job.h"

#include <stdio.h>
#include <stdlib.h>

static int require_room(const dpm_layout *layout, dpm_part part, int rank)
{
    if (part.data || !dpm_has_bytes(layout, part.stored))
        return DPM_OK;
    return dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for its part of an array", rank);
}

int dpm_job_broadcast(dpm_job *job, void *data, size_t size)
{
    DPM_TRY(dpm_require_state(job, DPM_MOVING, __func__));
    int problem = data || size == 0
                      ? DPM_OK
                      : dpm_fail(DPM_ERR_ARGUMENT, "a process gave %s no buffer", __func__);
    DPM_TRY(dpm_require_alike(job->transit.comm, problem,
                              &(dpm_signature){__func__, {{"size", size}}}));
    return dpm_broadcast(data, size, 0, job->transit.comm);
}

static int refill_halo(dpm_job *job, const dpm_layout *layout, void *block)
{
    dpm_requests *requests = &job->halos.receives;
    DPM_TRY(dpm_post_halo(requests, requests, job->inner, DPM_TAG_REFILL, layout, block));
    return dpm_requests_finish(requests);
}

static int move_blocks(dpm_job *job, const dpm_layout *layout, const void *old_block,
                       void *new_block, dpm_range *held, dpm_range *wanted)
{
    dpm_transit *transit = &job->transit;
    int rank, problem = dpm_check_layout(layout, job->size);
    MPI_Comm_rank(transit->comm, &rank);
    dpm_part source = {0}, target = {0};
    if (problem == DPM_OK && rank < transit->old_size)
        source = dpm_padded_part(layout, old_block, transit->old_size, rank);
    if (problem == DPM_OK && job->self.rank >= 0)
        target = dpm_padded_part(layout, new_block, job->size, job->self.rank);
    if (problem == DPM_OK)
        problem = require_room(layout, target, job->self.rank);
    if (problem == DPM_OK && require_room(layout, source, rank) != DPM_OK)
        problem = dpm_fail(DPM_ERR_ARGUMENT, "the old rank %d gave no block to move", rank);
    dpm_layout given = layout ? *layout : (dpm_layout){0};
    dpm_signature signature = {"dpm_job_move",
                               {{"outer", given.outer},
                                {"length", (uint64_t)given.length},
                                {"row_bytes", given.row_bytes},
                                {"halo", (uint64_t)given.halo},
                                {"periodic", dpm_wraps(&given)}}};
    DPM_TRY(dpm_require_alike(transit->comm, problem, &signature));
    DPM_TRY(problem);

    for (int i = 0; i < transit->size; i++) {
        if (i < transit->old_size)
            held[i] = dpm_lasting_rows(layout, transit->old_size, i);
        if (transit->new_ranks[i] >= 0)
            wanted[i] = dpm_lasting_rows(layout, job->size, transit->new_ranks[i]);
    }
    DPM_TRY(dpm_redistribute(transit->comm, DPM_TAG_ROWS, layout, held, source, wanted, target,
                             &transit->bytes_moved));
    return job->self.rank >= 0 ? refill_halo(job, layout, new_block) : DPM_OK;
}

int dpm_job_move(dpm_job *job, const dpm_layout *layout, const void *old_block, void *new_block)
{
    DPM_TRY(dpm_require_state(job, DPM_MOVING, __func__));
    dpm_range *ranges = calloc(2 * (size_t)job->transit.size, sizeof *ranges);
    if (!ranges)
        return dpm_no_memory();
    int status = move_blocks(job, layout, old_block, new_block, ranges, ranges + job->transit.size);
    free(ranges);
    return status;
}

/* Turn each rank's count into the rows that it holds and the rows that it gets. */
static int deal(dpm_job *job, size_t count, dpm_range *held, dpm_range *wanted)
{
    const dpm_transit *transit = &job->transit;
    dpm_range own = {0, (int64_t)count};
    DPM_TRY(DPM_MPI(MPI_Allgather(&own, 2, MPI_INT64_T, held, 2, MPI_INT64_T, transit->comm)));
    int64_t total = 0;
    for (int i = 0; i < transit->size; total = held[i++].stop)
        held[i] = (dpm_range){total, total + held[i].stop};
    for (int i = 0; i < transit->size; i++)
        wanted[i] = dpm_block(total, job->size, transit->new_ranks[i]);
    return DPM_OK;
}

int dpm_job_move_rows(dpm_job *job, const void *rows, size_t count, size_t row_bytes,
                      dpm_allocator allocate, void *context)
{
    DPM_TRY(dpm_require_state(job, DPM_MOVING, __func__));
    dpm_transit *transit = &job->transit;
    int problem = DPM_OK;
    if ((!rows && count > 0 && row_bytes > 0) || (!allocate && job->self.rank >= 0))
        problem = dpm_fail(DPM_ERR_ARGUMENT, "a process gave %s no rows or no allocator", __func__);
    DPM_TRY(dpm_require_alike(transit->comm, problem,
                              &(dpm_signature){__func__, {{"row_bytes", row_bytes}}}));
    DPM_TRY(problem);
    dpm_range *held = calloc(2 * (size_t)transit->size, sizeof *held);
    if (!held)
        return dpm_no_memory();
    dpm_range *wanted = held + transit->size;
    int rank, status = deal(job, count, held, wanted);
    MPI_Comm_rank(transit->comm, &rank);
    dpm_layout layout = {.outer = 1, .row_bytes = row_bytes};
    dpm_part source = {(char *)rows, held[rank]}, target = {NULL, wanted[rank]};
    if (status == DPM_OK && allocate && job->self.rank >= 0)
        target.data = allocate(context, (size_t)(target.stored.stop - target.stored.start));
    if (status == DPM_OK)
        status = dpm_share_error(transit->comm, require_room(&layout, target, job->self.rank));
    if (status == DPM_OK)
        status = dpm_redistribute(transit->comm, DPM_TAG_ROWS, &layout, held, source, wanted,
                                  target, &transit->bytes_moved);
    free(held);
    return status;
}

int dpm_job_gather(dpm_job *job, const dpm_layout *layout, const void *block, void *whole, int root)
{
    DPM_TRY(dpm_require_member(job, "gather"));
    char more[24], call[DPM_LAYOUT_CALL_BYTES];
    snprintf(more, sizeof more, ", root=%d", root);
    dpm_spell_layout(call, "gather", layout, more);
    int problem = dpm_check_block(layout, block, job->size, job->self.rank);
    dpm_part target = {whole, {0, 0}};
    if (problem == DPM_OK) {
        target.stored.stop = job->self.rank == root ? layout->length : 0;
        problem = require_room(layout, target, root);
    }
    DPM_TRY(dpm_agree(job, call, 0, problem, 0));
    DPM_TRY(problem);
    DPM_TRY(dpm_require_rank(job, root));

    dpm_range *held = calloc(2 * (size_t)job->size, sizeof *held);
    if (!held)
        return dpm_no_memory();
    for (int rank = 0; rank < job->size; rank++)
        held[rank] = dpm_block(layout->length, job->size, rank);
    held[job->size + root].stop = layout->length;
    uint64_t bytes_moved = 0;
    int status = dpm_redistribute(job->inner, DPM_TAG_ROWS, layout, held,
                                  dpm_padded_part(layout, block, job->size, job->self.rank),
                                  held + job->size, target, &bytes_moved);
    free(held);
    return status;
}
