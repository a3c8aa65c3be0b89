/* Going on after a process has died, by Open MPI's fault tolerance (ULFM).
 *
 * Whoever notices revokes every communicator, which ends the others' waits. The
 * survivors shrink the pool and build its table anew, since a change may have reached
 * only some of them. A death while the pool itself changes is beyond repair. */
#include "platform/runtime.h"
#include "recovery/recovery.h"
#include "world/world.h"

#include <stdlib.h>

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

enum { HANDLES = 4096 };
typedef enum { UNKNOWN, TO_REVOKE, TO_SPARE } comm_fate;

struct dpm_recovery {
    dpm_world *world;
    comm_fate fates[HANDLES]; /* of the process's communicators, by Fortran handle */
};

dpm_recovery *dpm_new_recovery(dpm_world *world)
{
    dpm_recovery *recovery = calloc(1, sizeof *recovery);
    if (recovery)
        recovery->world = world;
    return recovery;
}

#ifdef OMPI_HAVE_MPI_EXT_FTMPI

/* So that dpm still loads beside Open MPI 4, and can name the mismatch. */
#pragma weak MPIX_Comm_get_failed
#pragma weak MPIX_Comm_is_revoked
#pragma weak MPIX_Comm_revoke
#pragma weak MPIX_Comm_shrink

enum { UNUSED_HANDLES = 64 }; /* in a row; Open MPI numbers communicators densely */

static MPI_Comm comm_numbered(int handle)
{
    MPI_Comm comm = MPI_Comm_f2c(handle);
    return comm ? comm : MPI_COMM_NULL;
}

static void set_fates(dpm_recovery *recovery, comm_fate fate)
{
    for (int handle = 0, unused = 0; handle < HANDLES && unused < UNUSED_HANDLES; handle++) {
        bool exists = comm_numbered(handle) != MPI_COMM_NULL;
        unused = exists ? 0 : unused + 1;
        if (!exists || recovery->fates[handle] != TO_SPARE)
            recovery->fates[handle] = exists ? fate : UNKNOWN;
    }
}

static bool is_revoked(MPI_Comm comm)
{
    int revoked = 0;
    return comm != MPI_COMM_NULL && MPIX_Comm_is_revoked(comm, &revoked) == MPI_SUCCESS && revoked;
}

static bool has_lost(void *recovery)
{
    const dpm_world *world = ((dpm_recovery *)recovery)->world;
    MPI_Comm pool = world->pool->comm;
    if (pool == MPI_COMM_NULL)
        return false;
    MPI_Group failed;
    int count = 0, flag = 0;
    MPI_Iprobe(0, 0, MPI_COMM_SELF, &flag, MPI_STATUS_IGNORE); /* for the news to come in */
    if (MPIX_Comm_get_failed(pool, &failed) == MPI_SUCCESS) {
        MPI_Group_size(failed, &count);
        if (failed != MPI_GROUP_EMPTY)
            MPI_Group_free(&failed);
    }
    return count > 0 || is_revoked(pool) || is_revoked(world->inner);
}

static void note_comms(void *recovery)
{
    set_fates(recovery, TO_REVOKE);
}

bool dpm_protect(dpm_recovery *recovery)
{
    const dpm_world *world = recovery->world;
    dpm_pool *pool = world->pool;
    pool->protection.has_lost = has_lost;
    pool->protection.note_comms = note_comms;
    pool->protection.context = dpm_tolerates_faults() ? recovery : NULL;
    set_fates(recovery, TO_SPARE); /* they are older than the job, but for its own */
    MPI_Comm own[] = {pool->comm, world->inner, world->comm};
    for (size_t i = 0; i < sizeof own / sizeof *own; i++)
        if (own[i] != MPI_COMM_NULL && MPI_Comm_c2f(own[i]) < HANDLES)
            recovery->fates[MPI_Comm_c2f(own[i])] = TO_REVOKE;
    return pool->protection.context != NULL;
}

/* Also those that the program has made: it may be waiting there for a survivor. A
 * spawn in the background has only an intercommunicator and one of a single process. */
void dpm_revoke_all(dpm_recovery *recovery)
{
    dpm_pool *pool = recovery->world->pool;
    MPIX_Comm_revoke(pool->comm);
    for (int handle = 0; handle < HANDLES; handle++) {
        MPI_Comm comm =
            recovery->fates[handle] == TO_REVOKE ? comm_numbered(handle) : MPI_COMM_NULL;
        int inter = 0, size = 0;
        if (comm == MPI_COMM_NULL)
            continue;
        MPI_Comm_test_inter(comm, &inter);
        MPI_Comm_size(comm, &size);
        if (!inter && size > 1 && !is_revoked(comm))
            MPIX_Comm_revoke(comm);
    }
    set_fates(recovery, TO_SPARE);
    for (int i = 0; i < pool->table.process_count; i++)
        dpm_wake(&pool->wakeup, &pool->self, &pool->table.processes[i]);
}

/* Open MPI numbers one new communicator at a time, and the one with the lowest parent has the turn.
 * A making that a death cuts short keeps the turn for good, so the shrink would wait for ever.
 * A copy of MPI_COMM_SELF takes the turn from it, and gives it up. */
static int free_turn(void)
{
    MPI_Comm copy;
    DPM_TRY(DPM_MPI(MPI_Comm_dup(MPI_COMM_SELF, &copy)));
    return DPM_MPI(MPI_Comm_free(&copy));
}

int dpm_survivors(MPI_Comm comm, MPI_Comm *survivors)
{
    DPM_TRY(free_turn());
    DPM_TRY(DPM_MPI(MPIX_Comm_shrink(comm, survivors)));
    return DPM_MPI(MPI_Comm_set_errhandler(*survivors, MPI_ERRORS_RETURN));
}

#else

bool dpm_protect(dpm_recovery *recovery)
{
    (void)recovery;
    return false;
}

void dpm_revoke_all(dpm_recovery *recovery)
{
    (void)recovery;
}

int dpm_survivors(MPI_Comm comm, MPI_Comm *survivors)
{
    *survivors = comm;
    return dpm_fail(DPM_ERR_LOST, "this MPI cannot go on after a process has died");
}

#endif

static int rebuild_table(dpm_pool *pool)
{
    dpm_table *table = &pool->table;
    int generation = table->generation, count = 0;
    pool->self.rank = -1;
    pool->self.has_closed = false;
    MPI_Comm_size(pool->comm, &count);
    MPI_Comm_rank(pool->comm, &pool->rank);
    DPM_TRY(DPM_MPI(MPI_Allgather(&pool->self, sizeof pool->self, MPI_BYTE, table->processes,
                                  sizeof pool->self, MPI_BYTE, pool->comm)));
    if (table->processes[DPM_OWNER].id != DPM_OWNER)
        return dpm_fail(DPM_ERR_LOST, "the owner has died");
    DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &generation, 1, MPI_INT, MPI_MAX, pool->comm)));
    DPM_TRY(dpm_broadcast(&table->ticket, sizeof table->ticket, DPM_OWNER, pool->comm));
    DPM_TRY(dpm_share_hosts(pool));
    table->generation = generation + 1;
    table->process_count = count;
    table->size = 0;
    return DPM_OK;
}

int dpm_regroup(dpm_recovery *recovery)
{
    dpm_world *world = recovery->world;
    dpm_pool *pool = world->pool;
    if (pool->is_changing || pool->comm == MPI_COMM_NULL || world->state >= DPM_EXITED)
        return dpm_fail(DPM_ERR_LOST, "processes were joining or leaving the job");
    dpm_watch_stop(world);
    dpm_revoke_all(recovery);
    pool->is_changing = true;
    DPM_TRY(dpm_survivors(pool->comm, &pool->comm));
    DPM_TRY(dpm_abandon_world(world));
    pool->asker = -1;
    pool->request_balance = 0;
    pool->more_orders = pool->has_news = pool->news_sent = false;
    dpm_queue_clear(&pool->backlog);
    return rebuild_table(pool);
}

int dpm_reopen(dpm_recovery *recovery, const int *ranks)
{
    dpm_pool *pool = recovery->world->pool;
    for (int i = 0; i < pool->table.process_count; i++) {
        pool->table.processes[i].rank = ranks[i];
        pool->table.processes[i].has_served |= ranks[i] >= 0;
    }
    DPM_TRY(dpm_open_world(recovery->world));
    dpm_note_comms(pool);
    pool->is_changing = false;
    return DPM_OK;
}
