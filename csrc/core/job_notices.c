/* The calls of dpm.h for changes by notice: one member asks, and the others learn of it when they
 * poll. */
#include "job_layers.h"

#include <string.h>

static int require_notices(dpm_job *job, const char *call)
{
    if (!job)
        return dpm_fail(DPM_ERR_USAGE, "%s needs an open job", call);
    if (job->world.state != DPM_PARKED)
        DPM_TRY(dpm_require_state(world_of(job), DPM_ACTIVE, call));
    if (job->world.votes.used)
        return dpm_fail(DPM_ERR_USAGE, "%s cannot be used in a job that changes by steps", call);
    job->pool.is_by_notice = true;
    return DPM_OK;
}

int dpm_job_spawn(dpm_job *job, const char *const *command, int count, const char *const *names)
{
    DPM_TRY(require_notices(job, "spawn"));
    if (!dpm_is_owner(&job->pool))
        return dpm_fail(DPM_ERR_USAGE, "only the owner, rank 0 of the launch, can spawn; the "
                                       "other members poll");
    if (!command || !command[0])
        return dpm_fail(DPM_ERR_ARGUMENT, "the command to spawn is empty");
    if (count < 1)
        return dpm_fail(DPM_ERR_ARGUMENT, "the count to spawn must be at least 1, not %d", count);
    DPM_TRY(
        dpm_check_process_count(&job->pool.table, (int64_t)job->pool.table.process_count + count));
    for (int i = 0; names && i < count; i++)
        if (!names[i] || !names[i][0] || strlen(names[i]) >= DPM_NAME_BYTES)
            return dpm_fail(DPM_ERR_ARGUMENT, "name %d must have 1 to %d bytes", i,
                            DPM_NAME_BYTES - 1);
    return dpm_spawn_members(&job->pool, command, count, names);
}

int dpm_job_evict(dpm_job *job, int rank)
{
    DPM_TRY(require_notices(job, "remove"));
    DPM_TRY(dpm_require_rank(&job->pool.table, rank));
    int id = dpm_member_of(&job->pool.table, rank)->id; /* ranks may shift before it is served */
    return dpm_ask_owner(&job->pool, &(dpm_pool_message){.kind = DPM_REQUEST_EVICT,
                                                         .asker = job->pool.self.id,
                                                         .by_notice = true,
                                                         .list = &id,
                                                         .list_bytes = sizeof id});
}

int dpm_job_poll(dpm_job *job, int *changed)
{
    *changed = 0;
    if (job && (job->world.state == DPM_EXITED || job->world.state == DPM_ENDED))
        return DPM_OK;
    DPM_TRY(require_notices(job, "poll"));
    int generation = job->pool.table.generation;
    /* One change at most, so that every member sees every world. */
    for (int misses = 0; misses < 2 && !*changed && job->world.state != DPM_ENDED;) {
        bool handled = false;
        DPM_TRY(dpm_pump(&job->pool, &handled));
        misses += !handled && !job->pool.more_orders;
        *changed = job->pool.table.generation != generation;
    }
    return DPM_OK;
}
