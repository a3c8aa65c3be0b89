/* The owner's decisions: what to spawn, whom to admit, and who takes which role. */
#include "job.h"
#include "platform/runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int answer(dpm_job *job, int asker, int status)
{
    const char *message = status == DPM_OK ? "" : dpm_error_message();
    return dpm_obey(job, &(dpm_order){.kind = DPM_ORDER_ANSWER,
                                      .asker = asker,
                                      .status = status,
                                      .list = message,
                                      .list_bytes = strlen(message) + 1});
}

static int start_admission(dpm_job *job, dpm_batch *batch, const dpm_process *newcomers, int count,
                           const char *const *names, dpm_order how)
{
    int before = job->shared.process_count;
    dpm_process *table = realloc(job->processes, (size_t)(before + count) * sizeof *table);
    if (!table)
        return dpm_no_memory();
    job->processes = table;
    for (int i = 0; i < count; i++) {
        dpm_process *process = &table[before + i];
        *process = newcomers[i];
        process->id = job->shared.next_id++;
        if (names)
            snprintf(process->name, sizeof process->name, "%s", names[i]);
        else
            snprintf(process->name, sizeof process->name, "member-%d", process->id);
    }
    job->is_pool_changing = true;
    job->admission.batch = batch;
    job->admission.count = count;
    how.kind = DPM_ORDER_CONNECT;
    return dpm_obey(job, &how);
}

static int finish_admission(dpm_job *job, bool by_notice)
{
    dpm_order order = {.kind = DPM_ORDER_ADMIT, .by_notice = by_notice};
    return job->admission.started ? dpm_obey(job, &order) : DPM_OK;
}

/* Wait for the running batch, and start to admit it if it is `wanted`. */
static int collect(dpm_job *job, bool wanted, bool wait)
{
    dpm_batch *batch = job->batch;
    const dpm_process *newcomers = NULL;
    int count = 0;
    job->batch = NULL;
    DPM_TRY(dpm_batch_wait(batch, &newcomers, &count));
    if (wanted)
        return start_admission(job, batch, newcomers, count, NULL, (dpm_order){.wait = wait});
    DPM_TRY(dpm_batch_tell(batch, ""));
    dpm_batch_free(batch);
    return DPM_OK;
}

void dpm_dismiss_batch(dpm_job *job)
{
    if (job->batch && collect(job, false, true) != DPM_OK)
        dpm_warn(job, "a spawn that the job no longer needed failed: %s", dpm_error_message());
}

static int start_on_host(dpm_job *job, const char *const *command, int count, int site,
                         dpm_batch **batch)
{
    dpm_spawn_plan plan = {.command = command,
                           .count = count,
                           .host = job->hosts[site].name,
                           .site = site,
                           .is_far = site != job->self.site,
                           .across_hosts = job->shared.host_count > 1};
    return dpm_batch_start(&plan, job->greeting, &job->wakeup, batch);
}

/* For the first host that lacks processes. */
static int start_batch(dpm_job *job, const int *counts)
{
    if (!job->command)
        return dpm_fail(DPM_ERR_SPAWN, "too few processes are parked, and the owner has set no "
                                       "command to spawn");
    int site = 0;
    while (counts[site] <= 0)
        site++;
    return start_on_host(job, (const char *const *)job->command, counts[site], site, &job->batch);
}

static int start_reserve(dpm_job *job, int missing)
{
    int *counts = calloc(2 * (size_t)job->shared.host_count, sizeof *counts);
    if (!counts)
        return dpm_no_memory();
    int *loads = counts + job->shared.host_count;
    for (int i = 0; i < job->shared.process_count; i++)
        loads[job->processes[i].site]++;
    while (missing-- > 0) {
        int site = dpm_choose_site(job, &(dpm_growth){0}, loads);
        loads[site]++;
        counts[site]++;
    }
    int status = start_batch(job, counts);
    free(counts);
    return status;
}

static void give_up_reserve(dpm_job *job)
{
    dpm_warn(job, "the job goes on without spare processes: %s", dpm_error_message());
    job->reserve = 0;
}

bool dpm_tend_spawns(dpm_job *job)
{
    if (job->admission.started)
        return job->admission.connected;
    int missing = job->reserve && !job->batch ? job->reserve - dpm_count_parked(job) : 0;
    int room = job->shared.process_limit - job->shared.process_count;
    missing = missing < room ? missing : room;
    if (missing > 0 && start_reserve(job, missing) != DPM_OK)
        give_up_reserve(job);
    return job->batch && dpm_batch_is_settled(job->batch);
}

int dpm_job_set_command(dpm_job *job, const char *const *command, int reserve)
{
    if (!job || !command || !command[0] || reserve < 0)
        return dpm_fail(DPM_ERR_ARGUMENT, "%s needs a job, a program and a reserve of 0 or more",
                        __func__);
    if (!dpm_is_owner(job))
        return DPM_OK;
    DPM_TRY(dpm_check_process_count(job, (int64_t)job->size + reserve));
    char **copy = dpm_copy_command(command);
    if (!copy)
        return dpm_no_memory();
    free((void *)job->command);
    job->command = copy;
    job->reserve = reserve;
    dpm_tend_spawns(job);
    return DPM_OK;
}

/* Fill in how many each host lacks of the parked processes that are `wanted`; return the sum. */
static int count_missing(const dpm_job *job, const int *wanted, int *counts)
{
    int missing = 0;
    memcpy(counts, wanted, (size_t)job->shared.host_count * sizeof *counts);
    for (int i = 0; i < job->shared.process_count; i++)
        counts[job->processes[i].site] -= job->processes[i].rank < 0;
    for (int site = 0; site < job->shared.host_count; site++)
        missing += counts[site] > 0 ? counts[site] : 0;
    return missing;
}

static int provide(dpm_job *job, const int *wanted, bool wait, int *counts)
{
    int needed = 0;
    for (int site = 0; site < job->shared.host_count; site++)
        needed += wanted[site];
    for (;;) {
        int missing = count_missing(job, wanted, counts);
        bool urgent = wait && missing > 0;
        if (job->admission.started) {
            if (!urgent && !job->admission.connected)
                return DPM_OK;
            DPM_TRY(finish_admission(job, false));
            continue;
        }
        if (!job->batch && missing > 0)
            DPM_TRY(start_batch(job, counts));
        if (!job->batch || !(urgent || dpm_batch_is_settled(job->batch)))
            return DPM_OK;
        bool is_of_use = missing > 0 || dpm_count_parked(job) - needed < job->reserve;
        int status = collect(job, is_of_use, urgent);
        if (status != DPM_ERR_SPAWN || missing > 0)
            DPM_TRY(status);
        else
            give_up_reserve(job);
    }
}

static int provide_spares(dpm_job *job, const dpm_order *proposal)
{
    int *wanted = calloc(2 * (size_t)job->shared.host_count, sizeof *wanted);
    if (!wanted)
        return dpm_no_memory();
    if (proposal->list_bytes)
        memcpy(wanted, proposal->list, proposal->list_bytes);
    int status = provide(job, wanted, proposal->wait, wanted + job->shared.host_count);
    free(wanted);
    return status;
}

static const char *why_it_cannot_exit(const dpm_job *job, const dpm_process *process, bool drains)
{
    if (!dpm_can_exit_early())
        return "this MPI cannot finalise one process before the others";
    if (process->launch_rank < 0)
        return NULL;
    if (!job->shared.launchers_can_exit)
        return "the job has only a part of MPI_COMM_WORLD, and the rest would wait for it in "
               "MPI_Finalize";
    if (job->shared.launch_spans_hosts && !(drains && dpm_survives_exits_across_hosts()))
        return "the exit of a launch process would keep this MPI from spawning across hosts";
    return NULL;
}

static bool is_drained(const dpm_job *job, const dpm_order *proposal, int site)
{
    return proposal->growth.refit != DPM_KEEP_HOSTS && !proposal->growth.size &&
           job->hosts[site].planned == 0 && job->hosts[site].slots > 0;
}

static dpm_assignment dismiss(dpm_job *job, const dpm_order *proposal, int pool_rank)
{
    const dpm_process *process = &job->processes[pool_rank];
    bool drains = is_drained(job, proposal, process->site);
    dpm_leavers leavers = drains ? DPM_LEAVERS_EXIT : job->shared.leavers;
    if (pool_rank == DPM_OWNER || leavers == DPM_LEAVERS_PARK ||
        ((process->launch_rank >= 0 || !dpm_can_exit_early()) && leavers == DPM_LEAVERS_AUTO))
        return (dpm_assignment){pool_rank, DPM_PARKS};
    const char *obstacle = why_it_cannot_exit(job, process, drains);
    if (obstacle)
        dpm_warn(job, "%s parks instead of exiting: %s", process->name, obstacle);
    return (dpm_assignment){pool_rank, obstacle ? DPM_PARKS : DPM_EXITS};
}

/* `is_listed`, by pool rank, starts as all false. Returns the number of roles. */
static int assign_roles(dpm_job *job, const dpm_order *proposal, dpm_assignment *roles,
                        bool *is_listed)
{
    const int *ids = proposal->list;
    int listed = (int)(proposal->list_bytes / sizeof *ids), count = 0, size = job->size;
    for (int i = 0; i < listed; i++) {
        int pool_rank = dpm_pool_rank_of(job, ids[i]);
        bool leaves = i < listed - proposal->joiner_count;
        if (!leaves && size >= proposal->size)
            break;
        roles[count++] =
            leaves ? dismiss(job, proposal, pool_rank) : (dpm_assignment){pool_rank, DPM_JOINS};
        is_listed[pool_rank] = true;
        size += leaves ? -1 : 1;
    }
    for (int rank = job->size - 1; size > proposal->size; rank--) {
        if (!is_listed[job->world[rank]]) {
            roles[count++] = dismiss(job, proposal, job->world[rank]);
            size--;
        }
    }
    int spares = 0;
    bool trims = job->shared.leavers != DPM_LEAVERS_PARK && proposal->growth.size == 0 &&
                 dpm_can_exit_early();
    for (int i = 0; i < job->shared.process_count; i++) {
        const dpm_process *process = &job->processes[i];
        if (process->rank >= 0 || is_listed[i])
            continue;
        if (is_drained(job, proposal, process->site))
            roles[count++] = dismiss(job, proposal, i);
        else if (job->hosts[process->site].slots > 0 && ++spares > job->reserve && trims &&
                 process->launch_rank < 0 && !process->has_served)
            roles[count++] = (dpm_assignment){i, DPM_EXITS}; /* spawned for a superseded resize */
    }
    return count;
}

/* Returns the number of runs. The order of leavers does not matter. */
static int find_runs(const dpm_assignment *roles, int count, dpm_role_run *runs)
{
    int found = 0;
    for (int i = 0; i < count; i++) {
        dpm_role_run *last =
            found && runs[found - 1].role == roles[i].role ? &runs[found - 1] : NULL;
        if (last && roles[i].role != DPM_JOINS && roles[i].pool_rank == last->first - 1)
            last->first--, last->count++;
        else if (last && roles[i].pool_rank == last->first + last->count)
            last->count++;
        else
            runs[found++] = (dpm_role_run){roles[i].pool_rank, 1, roles[i].role};
    }
    return found;
}

static int change(dpm_job *job, const dpm_order *proposal)
{
    /* A batch could no longer be joined or dismissed once its host's launch processes had gone. */
    if (job->batch && is_drained(job, proposal, dpm_batch_site(job->batch)))
        dpm_dismiss_batch(job);
    DPM_TRY(finish_admission(job, false));
    size_t most = (size_t)job->shared.process_count;
    dpm_role_run *runs = calloc(most, sizeof *runs + sizeof(dpm_assignment) + sizeof(bool));
    if (!runs)
        return dpm_no_memory();
    dpm_assignment *roles = (dpm_assignment *)(runs + most);
    int count = assign_roles(job, proposal, roles, (bool *)(roles + most));
    dpm_order order = *proposal;
    order.kind = DPM_ORDER_CHANGE;
    order.list_bytes = (size_t)find_runs(roles, count, runs) * sizeof *runs;
    order.list = runs;
    int status = dpm_obey(job, &order);
    free(runs);
    return status;
}

static int end_if_all_closed(dpm_job *job)
{
    for (int rank = 0; rank < job->size; rank++)
        if (!job->processes[job->world[rank]].has_closed)
            return DPM_OK;
    DPM_TRY(finish_admission(job, false));
    return dpm_obey(job, &(dpm_order){.kind = DPM_ORDER_END});
}

static int evict(dpm_job *job, const dpm_order *proposal)
{
    int pool_rank = dpm_pool_rank_of(job, *(const int *)proposal->list);
    if (pool_rank < 0 || job->processes[pool_rank].rank < 0)
        return answer(job, proposal->asker, DPM_OK); /* it has left already */
    int status = dpm_check_removal(job, job->processes[pool_rank].rank, job->size - 1);
    if (status != DPM_OK)
        return answer(job, proposal->asker, status);
    dpm_order smaller = *proposal;
    smaller.size = job->size - 1;
    DPM_TRY(change(job, &smaller));
    return end_if_all_closed(job);
}

int dpm_serve(dpm_job *job, const dpm_order *proposal)
{
    if (proposal->kind == DPM_PROPOSE_SPARES)
        return answer(job, proposal->asker, provide_spares(job, proposal));
    if (proposal->kind == DPM_PROPOSE_HOSTS) {
        dpm_order order = *proposal;
        order.kind = DPM_ORDER_HOSTS;
        return dpm_obey(job, &order);
    }
    if (proposal->kind == DPM_PROPOSE_CHANGE)
        return change(job, proposal);
    if (proposal->kind == DPM_PROPOSE_EVICT)
        return evict(job, proposal);
    int pool_rank = dpm_pool_rank_of(job, proposal->asker);
    if (pool_rank >= 0)
        job->processes[pool_rank].has_closed = true;
    return end_if_all_closed(job);
}

int dpm_spawn_members(dpm_job *job, const char *const *command, int count, const char *const *names)
{
    dpm_batch *batch = NULL;
    const dpm_process *newcomers = NULL;
    DPM_TRY(start_on_host(job, command, count, job->self.site, &batch));
    DPM_TRY(dpm_batch_wait(batch, &newcomers, &count));
    DPM_TRY(start_admission(job, batch, newcomers, count, names,
                            (dpm_order){.wait = true, .by_notice = true}));
    DPM_TRY(finish_admission(job, true));
    dpm_role_run run = {job->shared.process_count - count, count, DPM_JOINS};
    return dpm_obey(job, &(dpm_order){.kind = DPM_ORDER_CHANGE,
                                      .asker = DPM_OWNER,
                                      .by_notice = true,
                                      .list = &run,
                                      .list_bytes = sizeof run});
}
