/* The calls of dpm.h that make a change, and that move, update and gather data. */
#include "job_layers.h"

#include <stdio.h>

int dpm_job_change(dpm_job *job)
{
    DPM_TRY(dpm_require_state(world_of(job), DPM_ACTIVE, __func__));
    return dpm_begin_change(&job->world);
}

int dpm_job_broadcast(dpm_job *job, void *data, size_t size)
{
    DPM_TRY(dpm_require_state(world_of(job), DPM_MOVING, __func__));
    return dpm_move_bytes(&job->world.move, data, size);
}

int dpm_job_move(dpm_job *job, const dpm_layout *layout, const void *old_block, void *new_block)
{
    DPM_TRY(dpm_require_state(world_of(job), DPM_MOVING, __func__));
    return dpm_move_blocks(&job->world.move, layout, old_block, new_block);
}

int dpm_job_move_rows(dpm_job *job, const void *rows, size_t count, size_t row_bytes,
                      dpm_allocator allocate, void *context)
{
    DPM_TRY(dpm_require_state(world_of(job), DPM_MOVING, __func__));
    return dpm_move_rows(&job->world.move, rows, count, row_bytes, allocate, context);
}

int dpm_job_commit(dpm_job *job, uint64_t *bytes_moved)
{
    DPM_TRY(dpm_require_state(world_of(job), DPM_MOVING, __func__));
    DPM_TRY(dpm_commit_change(&job->world));
    if (bytes_moved)
        *bytes_moved = job->world.move.bytes_moved;
    return DPM_OK;
}

int dpm_job_update_halo(dpm_job *job, const dpm_layout *layout, void *block, unsigned key)
{
    DPM_TRY(dpm_require_member(world_of(job), "update_halo"));
    return dpm_update_halo(&job->world, layout, block, key);
}

int dpm_job_gather(dpm_job *job, const dpm_layout *layout, const void *block, void *whole, int root)
{
    dpm_world *world = world_of(job);
    DPM_TRY(dpm_require_member(world, "gather"));
    char more[24], call[DPM_LAYOUT_CALL_BYTES];
    snprintf(more, sizeof more, ", root=%d", root);
    dpm_spell_layout(call, "gather", layout, more);
    int problem = dpm_check_gather(layout, block, whole, world->size, world->rank, root);
    DPM_TRY(dpm_agree(world, call, 0, problem, 0));
    DPM_TRY(problem);
    DPM_TRY(dpm_require_rank(world->table, root));
    return dpm_gather(world->inner, layout, block, whole, root);
}
