/* How a process comes into a pool, at the launch or as a newcomer, and how the pool ends. */
#include "base/private_comm.h"
#include "base/transfer.h"
#include "platform/connect.h"
#include "platform/hangup.h"
#include "platform/runtime.h"
#include "platform/settings.h"
#include "platform/site.h"
#include "pool/private.h"
#include "spawn/wrapper_shell.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void dpm_init_pool(dpm_pool *pool)
{
    *pool = (dpm_pool){.rank = -1, .asker = -1, .comm = MPI_COMM_NULL, .parent = MPI_COMM_NULL};
    dpm_handle_hangups();
    dpm_wakeup_open(&pool->wakeup);
    pool->self = dpm_this_process(&pool->wakeup);
}

void dpm_free_pool(dpm_pool *pool)
{
    dpm_free_comm(&pool->comm);
    for (int i = 0; !dpm_is_owner(pool) && i < pool->greeting.count; i++)
        free(pool->greeting.parts[i].data);
    if (!dpm_has_abandoned_spawn()) /* or its thread may still read them */
        free(pool->greeting.parts);
    dpm_wakeup_close(&pool->wakeup);
    dpm_queue_clear(&pool->warnings);
    dpm_queue_clear(&pool->notes);
    dpm_queue_clear(&pool->forecasts);
    dpm_queue_clear(&pool->backlog);
    free((void *)pool->command);
    dpm_free_table(&pool->table);
}

static int check_options(MPI_Comm comm, int size, dpm_leavers leavers, int keep_root)
{
    int count, options[6] = {size, (int)leavers, keep_root != 0};
    for (int i = 0; i < 3; i++)
        options[i + 3] = ~options[i];
    DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, options, 6, MPI_INT, MPI_MAX, comm)));
    for (int i = 0; i < 3; i++)
        if (options[i] != ~options[i + 3])
            return dpm_fail(DPM_ERR_ARGUMENT, "the ranks gave different options for the job");
    MPI_Comm_size(comm, &count);
    if (size < 0 || size > count)
        return dpm_fail(DPM_ERR_ARGUMENT, "a world of %d cannot start among %d processes", size,
                        count);
    if ((unsigned)leavers > DPM_LEAVERS_EXIT)
        return dpm_fail(DPM_ERR_ARGUMENT, "%d is no dpm_leavers value", (int)leavers);
    return DPM_OK;
}

/* Read the owner's DPM_HOSTS, and find this process's site. */
static int list_hosts(dpm_pool *pool)
{
    const char *list = dpm_is_owner(pool) ? dpm_getenv("DPM_HOSTS") : NULL;
    int status = list ? dpm_add_listed_hosts(&pool->table, list, pool->self.host) : DPM_OK;
    int count = status == DPM_OK ? pool->table.host_count : -1;
    DPM_TRY(dpm_broadcast(&count, sizeof count, DPM_OWNER, pool->comm));
    if (count < 0)
        return dpm_share_error_of(pool->comm, DPM_OWNER, status);
    pool->table.host_count = count;
    DPM_TRY(dpm_share_hosts(pool));
    pool->self.site = dpm_find_own_site(&pool->table, pool->self.host);
    return DPM_OK;
}

static int read_max_size(int64_t *allowed)
{
    const char *text = getenv("DPM_MAX_SIZE");
    *allowed = text ? strtoll(text, NULL, 10) : 0;
    if (text && (*allowed < 1 || text[strspn(text, "0123456789")]))
        return dpm_fail(DPM_ERR_ARGUMENT, "DPM_MAX_SIZE must be a positive integer, not '%s'",
                        text);
    return DPM_OK;
}

static int agree_on_limit(dpm_pool *pool, int64_t wanted)
{
    struct {
        int64_t cores, allowed, wanted, problem;
    } most = {.cores = dpm_count_cores(), .wanted = wanted};
    int problem = read_max_size(&most.allowed);
    most.problem = problem;
    DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &most, sizeof most / sizeof(int64_t), MPI_INT64_T,
                                  MPI_MAX, pool->comm)));
    if (most.problem != DPM_OK)
        return dpm_share_error(pool->comm, problem);
    dpm_set_process_limit(&pool->table, (int)most.cores, most.allowed);
    return dpm_check_process_count(&pool->table, most.wanted);
}

int dpm_found_pool(dpm_pool *pool, MPI_Comm comm, int size, dpm_leavers leavers, int keep_root,
                   int64_t wanted)
{
    int count, likeness;
    DPM_TRY(dpm_private_copy(comm, &pool->comm));
    DPM_TRY(check_options(pool->comm, size, leavers, keep_root));
    MPI_Comm_size(pool->comm, &count);
    MPI_Comm_rank(pool->comm, &pool->rank);
    /* The rest of a launch would wait in MPI_Finalize for those that left early. */
    MPI_Comm_compare(comm, MPI_COMM_WORLD, &likeness);
    pool->table = (dpm_table){.leavers = leavers,
                              .keep_root = keep_root != 0,
                              .launchers_can_exit = likeness != MPI_UNEQUAL,
                              .next_id = count,
                              .process_count = count};
    pool->self.id = pool->rank;
    pool->self.has_served = size == 0 || pool->rank < size;
    pool->self.rank = pool->self.has_served ? pool->rank : -1;
    MPI_Comm_rank(MPI_COMM_WORLD, &pool->self.launch_rank);
    snprintf(pool->self.name, sizeof pool->self.name, "member-%d", pool->self.id);
    DPM_TRY(list_hosts(pool));
    dpm_clock_model *clocks = NULL;
    pool->self.clock.is_set = dpm_is_owner(pool);
    int status = dpm_align_pool(pool->comm, pool->self.clock, &clocks);
    if (status == DPM_OK)
        pool->self.clock = clocks[pool->rank];
    free(clocks);
    DPM_TRY(status);
    pool->table.processes = calloc((size_t)count, sizeof *pool->table.processes);
    if (!pool->table.processes)
        return dpm_no_memory();
    DPM_TRY(DPM_MPI(MPI_Allgather(&pool->self, sizeof pool->self, MPI_BYTE, pool->table.processes,
                                  sizeof pool->self, MPI_BYTE, pool->comm)));
    DPM_TRY(dpm_add_launch_hosts(&pool->table));
    return agree_on_limit(pool, wanted);
}

int dpm_arrive(dpm_pool *pool, bool *dismissed)
{
    MPI_Comm_get_parent(&pool->parent);
    MPI_Comm_set_errhandler(pool->parent, MPI_ERRORS_RETURN);
    dpm_connect_across_hosts(false);
    pool->admission.across_hosts = getenv(DPM_SPAWNED_ACROSS) != NULL;
    dpm_wrapper_follow();
    dpm_prepare_for_spawns();
    dpm_allow_early_exit();
    DPM_TRY(dpm_receive_greeting(pool->parent, &pool->greeting, dismissed));
    return *dismissed ? DPM_MPI(MPI_Comm_disconnect(&pool->parent)) : DPM_OK;
}

static bool has_all_orders(void *pool)
{
    return !((const dpm_pool *)pool)->more_orders;
}

int dpm_enter_pool(dpm_pool *pool, const char *problem, bool *dismissed)
{
    char port[DPM_PORT_BYTES];
    DPM_TRY(dpm_await_verdict(pool->parent, &pool->wakeup, problem, port));
    *dismissed = !port[0];
    if (*dismissed)
        return DPM_MPI(MPI_Comm_disconnect(&pool->parent));
    DPM_TRY(dpm_seek_admission(pool, port));
    return dpm_pump_until(pool, has_all_orders, pool, true, 0);
}

int dpm_disband_pool(dpm_pool *pool)
{
    for (int i = 0; i < pool->table.process_count; i++)
        if (pool->table.processes[i].launch_rank < 0 && i != pool->rank &&
            pool->table.processes[i].site == pool->self.site && pool->self.launch_rank >= 0)
            dpm_note_departure(pool->table.processes[i].pid);
    DPM_TRY(DPM_MPI(MPI_Barrier(pool->comm)));
    dpm_dismiss_batch(pool);
    return DPM_OK;
}
