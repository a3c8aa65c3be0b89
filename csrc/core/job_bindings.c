/* The calls of bindings.h that reach into a job's layers. */
#include "job_layers.h"

#include <stdlib.h>

dpm_world *dpm_job_world(dpm_job *job)
{
    return &job->world;
}

dpm_recovery *dpm_job_recovery(dpm_job *job)
{
    return job->recovery;
}

dpm_guard *dpm_job_guard(dpm_job *job)
{
    return job->guard;
}

dpm_watchdog *dpm_job_watchdog(dpm_job *job)
{
    return job->watchdog;
}

dpm_reporter *dpm_job_reporter(dpm_job *job)
{
    return job->reporter;
}

dpm_job_facts dpm_job_describe(const dpm_job *job)
{
    const dpm_table *table = &job->pool.table;
    const dpm_world *world = &job->world;
    return (dpm_job_facts){
        .process_count = table->process_count,
        .host_count = table->host_count,
        .awaited_size = world->plan.growth.size,
        .size_limit = world->plan.limit,
        .old_size = world->movers.old_size,
        .is_admitting = job->pool.admission.started,
        .is_drained = table->hosts && table->hosts[job->pool.self.site].slots == 0,
        .has_joiners = world->movers.count > world->movers.old_size,
        .has_leavers = world->movers.count > table->size,
        .stall_seconds = world->stall_seconds,
        .longest = world->votes.request == MPI_REQUEST_NULL ? world->votes.result.longest : 0,
        .pool = job->pool.comm,
        .inner = world->inner,
        .transit = world->move.comm};
}

bool dpm_job_is_asker(const dpm_job *job)
{
    return job->pool.self.id == dpm_world_asker(&job->pool.table);
}

dpm_member dpm_job_process(const dpm_job *job, int pool_rank)
{
    const dpm_process *process = &job->pool.table.processes[pool_rank];
    return (dpm_member){process->id, process->rank, process->pid, process->name, process->host};
}

const char *dpm_job_host(const dpm_job *job, int site, int *slots)
{
    const dpm_host *host = &job->pool.table.hosts[site];
    *slots = host->slots;
    return host->is_spent ? NULL : host->name;
}

int dpm_job_place_of(const dpm_job *job, int rank)
{
    int place = 0;
    while (place < job->world.movers.count && job->world.movers.new_ranks[place] != rank)
        place++;
    return place;
}

MPI_Comm dpm_job_take_comm(dpm_job *job)
{
    MPI_Comm comm = job->world.comm;
    job->world.comm = MPI_COMM_NULL;
    return comm;
}

int dpm_job_add_greeting(dpm_job *job, void *data, size_t size)
{
    dpm_greeting *greeting = &job->pool.greeting;
    dpm_bytes *parts = realloc(greeting->parts, (size_t)(greeting->count + 1) * sizeof *parts);
    if (!parts)
        return dpm_no_memory();
    greeting->parts = parts;
    parts[greeting->count++] = (dpm_bytes){data, size};
    return DPM_OK;
}

bool dpm_job_take_greeting(dpm_job *job, int index, dpm_message *part)
{
    if (dpm_is_owner(&job->pool) || index >= job->pool.greeting.count)
        return false;
    dpm_bytes *kept = &job->pool.greeting.parts[index];
    *part = (dpm_message){DPM_OWNER, kept->data, kept->size};
    *kept = (dpm_bytes){0};
    return true;
}

const char *dpm_job_take_forecast(dpm_job *job, size_t *size)
{
    const dpm_item *item = dpm_queue_take(&job->pool.forecasts);
    *size = item ? item->size : 0;
    return item ? item->data : NULL;
}

bool dpm_job_has_lost(const dpm_job *job)
{
    return dpm_has_lost(&job->pool);
}

void dpm_job_note_comms(dpm_job *job)
{
    dpm_note_comms(&job->pool);
}

bool dpm_job_is_making_comm(const dpm_job *job)
{
    return job->pool.comms_in_making > 0;
}
