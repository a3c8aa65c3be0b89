/* The calls of dpm.h that open a job, close it and describe it. */
#include "job_layers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void destroy(dpm_job *job)
{
    dpm_stop_watchdog(job->watchdog);
    free(job->watchdog);
    free(job->reporter);
    dpm_free_guard(job->guard);
    free(job->recovery);
    dpm_free_world(&job->world);
    dpm_free_pool(&job->pool);
    dpm_clock_free(&job->clock);
    free(job);
}

static int allocate(dpm_job **job)
{
    dpm_job *made = *job = calloc(1, sizeof *made);
    if (!made)
        return dpm_no_memory();
    dpm_init_pool(&made->pool);
    DPM_TRY(dpm_init_world(&made->world, &made->pool));
    made->recovery = dpm_new_recovery(&made->world);
    made->guard = dpm_new_guard(&made->world, made->recovery);
    made->reporter = dpm_new_reporter(&made->world);
    made->watchdog = dpm_new_watchdog(&made->world);
    bool is_whole = made->recovery && made->guard && made->reporter && made->watchdog;
    return is_whole ? DPM_OK : dpm_no_memory();
}

static int keep_if_fine(dpm_job **job, int status)
{
    if (status != DPM_OK && *job) {
        destroy(*job);
        *job = NULL;
    }
    return status;
}

int dpm_job_create(MPI_Comm comm, int size, dpm_leavers leavers, int keep_root, dpm_job **job)
{
    return dpm_job_create_for(comm, size, leavers, keep_root, 0, job);
}

int dpm_job_create_for(MPI_Comm comm, int size, dpm_leavers leavers, int keep_root, int64_t wanted,
                       dpm_job **job)
{
    *job = NULL;
    dpm_configure();
    DPM_TRY(dpm_require_intracomm(comm));
    int status = allocate(job);
    if (status == DPM_OK)
        status = dpm_found_pool(&(*job)->pool, comm, size, leavers, keep_root, wanted);
    if (status == DPM_OK)
        status = dpm_open_world(&(*job)->world);
    return keep_if_fine(job, status);
}

int dpm_spawned(void)
{
    MPI_Comm parent = MPI_COMM_NULL;
    if (dpm_require_mpi() == DPM_OK)
        MPI_Comm_get_parent(&parent);
    return parent != MPI_COMM_NULL;
}

int dpm_job_arrive(dpm_job **job)
{
    *job = NULL;
    dpm_configure();
    DPM_TRY(dpm_require_mpi());
    if (!dpm_spawned())
        return dpm_fail(DPM_ERR_USAGE, "this process was not spawned, or has joined already");
    int status = allocate(job);
    bool dismissed = false;
    if (status == DPM_OK)
        status = dpm_arrive(&(*job)->pool, &dismissed);
    if (dismissed)
        dpm_dismiss_newcomer(&(*job)->world);
    return keep_if_fine(job, status);
}

int dpm_job_enter(dpm_job *job, const char *problem)
{
    if (job->world.state == DPM_EXITED)
        return DPM_OK;
    bool dismissed = false;
    int status = dpm_enter_pool(&job->pool, problem, &dismissed);
    if (dismissed)
        dpm_dismiss_newcomer(&job->world);
    return status;
}

int dpm_job_join(dpm_job **job)
{
    DPM_TRY(dpm_job_arrive(job));
    return keep_if_fine(job, dpm_job_enter(*job, NULL));
}

static bool is_awake(void *job)
{
    return dpm_job_state(job) != DPM_PARKED || ((dpm_job *)job)->pool.forecasts.first;
}

int dpm_job_wait(dpm_job *job, double timeout_seconds)
{
    if (!job)
        return dpm_require_state(NULL, DPM_PARKED, __func__);
    int status = dpm_pump_until(&job->pool, is_awake, job, false,
                                timeout_seconds < 0 ? 0 : dpm_seconds() + timeout_seconds);
    return status == DPM_ERR_TIMEOUT ? DPM_OK : status;
}

static bool is_over(void *job)
{
    return dpm_job_state(job) != DPM_ACTIVE && dpm_job_state(job) != DPM_PARKED;
}

static void settle_last(dpm_job *job)
{
    job->verdict = dpm_settle(&job->world, "the end of the job");
    snprintf(job->verdict_reason, sizeof job->verdict_reason, "%s", dpm_error_message());
}

/* A member that has failed before the world's first vote waits for the others in a vote. */
static bool is_over_or_stopped(void *subject)
{
    dpm_job *job = subject;
    return is_over(job) || (job->world.state == DPM_ACTIVE && !job->world.votes.settled &&
                            dpm_job_watch(job) != DPM_OK);
}

int dpm_job_end(dpm_job *job)
{
    if (job->world.state == DPM_ACTIVE) {
        dpm_give_up_requests(&job->world, true);
        DPM_TRY(dpm_send_request(&job->pool, &(dpm_pool_message){.kind = DPM_REQUEST_CLOSE,
                                                                 .asker = job->pool.self.id}));
    }
    DPM_TRY(dpm_pump_until(&job->pool, is_over_or_stopped, job, true, 0));
    if (!is_over(job))
        settle_last(job);
    DPM_TRY(dpm_pump_until(&job->pool, is_over, job, true, 0));
    if (job->world.state == DPM_MOVING)
        return dpm_fail(DPM_ERR_USAGE, "the job was closed in the middle of a change");
    return DPM_OK;
}

int dpm_job_close(dpm_job **job)
{
    dpm_job *closing = *job;
    if (!closing)
        return DPM_OK;
    *job = NULL;
    dpm_pool *pool = &closing->pool;
    dpm_world *world = &closing->world;
    bool has_voted = world->votes.used || (world->has_updated_halos && !pool->is_by_notice);
    if (world->state == DPM_ACTIVE && has_voted && !world->votes.settled)
        settle_last(closing);
    dpm_stop_pace_thread(world);
    int status = dpm_job_end(closing), verdict = closing->verdict;
    char reason[DPM_MESSAGE_BYTES];
    memcpy(reason, closing->verdict_reason, sizeof reason);
    if (world->state == DPM_EXITED)
        dpm_note_own_departure();
    if (status == DPM_OK && world->state == DPM_ENDED)
        status = dpm_disband_pool(pool);
    if (status == DPM_OK && world->state == DPM_ENDED && world->comm != MPI_COMM_NULL)
        dpm_drop_strays(world->comm, NULL);
    dpm_watch_stop(world);
    /* Nobody can read these once the job is freed. */
    for (const char *text; (text = dpm_job_warning(closing));)
        fprintf(stderr, "dpm: %s\n", text);
    if (!pool->batch && !pool->admission.started) /* or a thread still uses the job */
        destroy(closing);
    if (verdict == DPM_OK)
        return status;
    if (status == DPM_OK)
        return dpm_fail(verdict, "%s", reason);
    return dpm_fail(status, "%s. Before that: %s", dpm_error_message(), reason);
}

const char *dpm_job_warning(dpm_job *job)
{
    const dpm_item *warning = dpm_queue_take(&job->pool.warnings);
    return warning ? warning->data : NULL;
}

dpm_state dpm_job_state(const dpm_job *job)
{
    return job ? job->world.state : DPM_ENDED;
}

MPI_Comm dpm_job_comm(const dpm_job *job)
{
    return job && dpm_finish_comm((dpm_world *)&job->world) == DPM_OK ? job->world.comm
                                                                      : MPI_COMM_NULL;
}

int dpm_job_rank(const dpm_job *job)
{
    return job ? job->pool.self.rank : -1;
}

int dpm_job_size(const dpm_job *job)
{
    return job ? job->pool.table.size : 0;
}

int dpm_job_generation(const dpm_job *job)
{
    return job ? job->pool.table.generation : 0;
}

int dpm_job_id(const dpm_job *job)
{
    return job ? job->pool.self.id : -1;
}

int dpm_job_member(const dpm_job *job, int rank, dpm_member *member)
{
    if (!job)
        return dpm_require_state(NULL, DPM_ACTIVE, __func__);
    DPM_TRY(dpm_require_rank(&job->pool.table, rank));
    const dpm_process *process = dpm_member_of(&job->pool.table, rank);
    *member = (dpm_member){process->id, rank, process->pid, process->name, process->host};
    return DPM_OK;
}

double dpm_job_now(dpm_job *job)
{
    return job->clock ? dpm_clock_now(job->clock)
                      : dpm_model_time(&job->pool.self.clock, dpm_read_source((dpm_source){0}));
}

void dpm_job_shift_clock(dpm_job *job, double seconds)
{
    job->pool.self.clock.offset += seconds;
    for (int i = 0; i < job->pool.table.process_count; i++)
        job->pool.table.processes[i].clock.offset += seconds;
}

dpm_clock *dpm_job_clock(dpm_job *job)
{
    if (job && !job->clock)
        job->clock = dpm_new_clock((dpm_source){0}, job->pool.self.clock);
    if (!job || !job->clock)
        return NULL;
    if (job->clock_generation != job->pool.table.generation + 1 && job->pool.table.size > 0) {
        dpm_clock_peer *peers = dpm_resize_peers(job->clock, job->pool.table.size);
        if (!peers)
            return NULL;
        for (int rank = 0; rank < job->pool.table.size; rank++) {
            const dpm_process *process = dpm_member_of(&job->pool.table, rank);
            peers[rank] = (dpm_clock_peer){.model = process->clock, .pid = process->pid};
            memcpy(peers[rank].host, process->host, sizeof peers[rank].host);
        }
        job->clock_generation = job->pool.table.generation + 1;
    }
    job->clock->users++;
    return job->clock;
}
