/* The owner's spawns: when to start a batch and where, and whether to admit it. One batch runs at
 * a time. */
#include "pool/private.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_KILLED_BATCHES = 3 }; /* in a row, after which the program itself is the likely cause */

static int start_admission(dpm_pool *pool, dpm_batch *batch, const dpm_process *newcomers,
                           int count, const char *const *names, dpm_pool_message how)
{
    int before = pool->table.process_count;
    dpm_process *table = realloc(pool->table.processes, (size_t)(before + count) * sizeof *table);
    if (!table)
        return dpm_no_memory();
    pool->table.processes = table;
    for (int i = 0; i < count; i++) {
        dpm_process *process = &table[before + i];
        *process = newcomers[i];
        process->id = pool->table.next_id++;
        if (names)
            snprintf(process->name, sizeof process->name, "%s", names[i]);
        else
            snprintf(process->name, sizeof process->name, "member-%d", process->id);
    }
    pool->is_changing = true;
    pool->admission.batch = batch;
    pool->admission.count = count;
    how.kind = DPM_ORDER_CONNECT;
    return dpm_obey(pool, &how);
}

int dpm_admit_batch(dpm_pool *pool, bool by_notice)
{
    dpm_pool_message order = {.kind = DPM_ORDER_ADMIT, .by_notice = by_notice};
    return pool->admission.started ? dpm_obey(pool, &order) : DPM_OK;
}

/* Wait for the running batch, and start to admit it if it is `wanted`. In a job that outlives
 * deaths, a batch that was killed is no error: it is missing again. */
static int collect(dpm_pool *pool, bool wanted, bool wait)
{
    dpm_batch *batch = pool->batch;
    const dpm_process *newcomers = NULL;
    int count = 0;
    bool was_killed = false;
    pool->batch = NULL;
    int status = dpm_batch_wait(batch, &newcomers, &count, &was_killed);
    if (was_killed && pool->protection.context && ++pool->killed_batches < MOST_KILLED_BATCHES)
        return DPM_OK;
    pool->killed_batches = 0;
    DPM_TRY(status);
    if (wanted)
        return start_admission(pool, batch, newcomers, count, NULL,
                               (dpm_pool_message){.wait = wait});
    DPM_TRY(dpm_batch_tell(batch, ""));
    dpm_batch_free(batch);
    return DPM_OK;
}

void dpm_dismiss_batch(dpm_pool *pool)
{
    if (pool->batch && collect(pool, false, true) != DPM_OK)
        dpm_warn(&pool->warnings, "a spawn that the job no longer needed failed: %s",
                 dpm_error_message());
}

static int start_on_host(dpm_pool *pool, const char *const *command, int count, int site,
                         bool is_ahead, dpm_batch **batch)
{
    dpm_spawn_plan plan = {.command = command,
                           .count = count,
                           .host = pool->table.hosts[site].name,
                           .site = site,
                           .is_far = site != pool->self.site,
                           .across_hosts = pool->table.host_count > 1,
                           .is_shielded = pool->shields_newcomers,
                           .is_ahead = is_ahead};
    return dpm_batch_start(&plan, pool->greeting, &pool->wakeup, batch);
}

/* For the first host that lacks processes. */
static int start_batch(dpm_pool *pool, const int *counts, bool is_ahead)
{
    if (!pool->command)
        return dpm_fail(DPM_ERR_SPAWN, "too few processes are parked, and the owner has set no "
                                       "command to spawn");
    int site = 0;
    while (counts[site] <= 0)
        site++;
    return start_on_host(pool, (const char *const *)pool->command, counts[site], site, is_ahead,
                         &pool->batch);
}

static int start_reserve(dpm_pool *pool, int missing)
{
    int *counts = calloc(2 * (size_t)pool->table.host_count, sizeof *counts);
    if (!counts)
        return dpm_no_memory();
    int *loads = counts + pool->table.host_count;
    for (int i = 0; i < pool->table.process_count; i++)
        loads[pool->table.processes[i].site]++;
    while (missing-- > 0) {
        int site = dpm_choose_site(&pool->table, &(dpm_growth){0}, loads);
        loads[site]++;
        counts[site]++;
    }
    int status = start_batch(pool, counts, true);
    free(counts);
    return status;
}

static void give_up_reserve(dpm_pool *pool)
{
    dpm_warn(&pool->warnings, "the job goes on without spare processes: %s", dpm_error_message());
    pool->reserve = 0;
}

bool dpm_tend_spawns(dpm_pool *pool)
{
    if (pool->admission.started)
        return pool->admission.connected;
    int missing =
        pool->reserve && !pool->batch ? pool->reserve - dpm_count_parked(&pool->table) : 0;
    int room = pool->table.process_limit - pool->table.process_count;
    missing = missing < room ? missing : room;
    if (missing > 0 && start_reserve(pool, missing) != DPM_OK)
        give_up_reserve(pool);
    return pool->batch && dpm_batch_is_settled(pool->batch);
}

/* Fill in how many each host lacks of the parked processes that are `wanted`; return the sum. */
static int count_missing(const dpm_pool *pool, const int *wanted, int *counts)
{
    int missing = 0;
    memcpy(counts, wanted, (size_t)pool->table.host_count * sizeof *counts);
    for (int i = 0; i < pool->table.process_count; i++)
        counts[pool->table.processes[i].site] -= pool->table.processes[i].rank < 0;
    for (int site = 0; site < pool->table.host_count; site++)
        missing += counts[site] > 0 ? counts[site] : 0;
    return missing;
}

/* An admission that a dead process misses is beyond repair, so the batch waits for the recovery. */
static int await_batch_in_sound_pool(dpm_pool *pool)
{
    dpm_batch_await_settled(pool->batch);
    return dpm_has_lost(pool) ? dpm_fail(DPM_ERR_LOST, "a process of the job has died") : DPM_OK;
}

static int provide(dpm_pool *pool, const int *wanted, bool wait, int *counts)
{
    int needed = 0;
    for (int site = 0; site < pool->table.host_count; site++)
        needed += wanted[site];
    for (;;) {
        int missing = count_missing(pool, wanted, counts);
        bool urgent = wait && missing > 0;
        if (pool->admission.started) {
            if (!urgent && !pool->admission.connected)
                return DPM_OK;
            DPM_TRY(dpm_admit_batch(pool, false));
            continue;
        }
        if (!pool->batch && missing > 0)
            DPM_TRY(start_batch(pool, counts, !wait));
        if (!pool->batch || !(urgent || dpm_batch_is_settled(pool->batch)))
            return DPM_OK;
        DPM_TRY(await_batch_in_sound_pool(pool));
        bool is_of_use = missing > 0 || dpm_count_parked(&pool->table) - needed < pool->reserve;
        int status = collect(pool, is_of_use, urgent);
        if (status != DPM_ERR_SPAWN || missing > 0)
            DPM_TRY(status);
        else
            give_up_reserve(pool);
    }
}

int dpm_provide_spares(dpm_pool *pool, const dpm_pool_message *request)
{
    int *wanted = calloc(2 * (size_t)pool->table.host_count, sizeof *wanted);
    if (!wanted)
        return dpm_no_memory();
    if (request->list_bytes)
        memcpy(wanted, request->list, request->list_bytes);
    int status = provide(pool, wanted, request->wait, wanted + pool->table.host_count);
    free(wanted);
    return status;
}

int dpm_spawn_members(dpm_pool *pool, const char *const *command, int count,
                      const char *const *names)
{
    dpm_batch *batch = NULL;
    const dpm_process *newcomers = NULL;
    DPM_TRY(start_on_host(pool, command, count, pool->self.site, false, &batch));
    DPM_TRY(dpm_batch_wait(batch, &newcomers, &count, NULL));
    DPM_TRY(start_admission(pool, batch, newcomers, count, names,
                            (dpm_pool_message){.wait = true, .by_notice = true}));
    DPM_TRY(dpm_admit_batch(pool, true));
    dpm_role_run run = {pool->table.process_count - count, count, DPM_JOINS};
    return dpm_obey(pool, &(dpm_pool_message){.kind = DPM_ORDER_CHANGE,
                                              .asker = DPM_OWNER,
                                              .by_notice = true,
                                              .list = &run,
                                              .list_bytes = sizeof run});
}
