/* The calls of dpm.h that make a change, and that move, update and gather data. */
#include "job_layers.h"

#include <stdio.h>

int dpm_job_change(dpm_job *job)
{
    DPM_TRY(dpm_require_state(world_of(job), DPM_ACTIVE, __func__));
    return dpm_begin_change(&job->world);
}

int dpm_job_old_size(const dpm_job *job)
{
    return job ? job->world.movers.old_size : 0;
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

int dpm_job_move_arrays(dpm_job *job, const dpm_array *arrays, int count)
{
    DPM_TRY(dpm_require_state(world_of(job), DPM_MOVING, __func__));
    return dpm_move_arrays(&job->world.move, arrays, count, DPM_OK);
}

int dpm_job_move_rows(dpm_job *job, const void *rows, size_t count, size_t row_bytes,
                      dpm_allocator allocate, void *context)
{
    DPM_TRY(dpm_require_state(world_of(job), DPM_MOVING, __func__));
    return dpm_move_rows(&job->world.move, rows, count, row_bytes, NULL, allocate, context);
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
    layout = layout ? layout : &(dpm_layout){.length = -1}; /* which all members then refuse */
    dpm_halo halo = {layout, {.data = block}, layout->row_bytes, key};
    return dpm_update_halo(&job->world, &halo);
}

int dpm_job_update_box_halo(dpm_job *job, const dpm_part *part, size_t item_bytes, unsigned key)
{
    DPM_TRY(dpm_require_member(world_of(job), "update_halo"));
    return dpm_update_halo(&job->world,
                           &(dpm_halo){NULL, part ? *part : (dpm_part){0}, item_bytes, key});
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

/* ---- Those of bindings.h ---- */

static int move_of(dpm_job *job, dpm_move *within, dpm_move **move)
{
    dpm_world *world = world_of(job);
    *move = &world->move;
    if (world->state == DPM_MOVING)
        return DPM_OK;
    DPM_TRY(dpm_require_member(world, "a move"));
    *within = dpm_move_within(world->inner);
    *move = within;
    return DPM_OK;
}

int dpm_job_carry_arrays(dpm_job *job, const dpm_array *arrays, int count, uint64_t *bytes_moved)
{
    dpm_move within, *move;
    DPM_TRY(move_of(job, &within, &move));
    DPM_TRY(dpm_move_arrays(move, arrays, count, DPM_OK));
    *bytes_moved = move->bytes_moved;
    return DPM_OK;
}

int dpm_job_carry_rows(dpm_job *job, const void *rows, size_t count, size_t row_bytes,
                       const double *weights, dpm_allocator allocate, void *context)
{
    dpm_move within, *move;
    DPM_TRY(move_of(job, &within, &move));
    return dpm_move_rows(move, rows, count, row_bytes, weights, allocate, context);
}
