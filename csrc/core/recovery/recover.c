/* Going on after a process has died, by Open MPI's fault tolerance (ULFM).
 *
 * Whoever notices revokes every communicator, which ends the others' waits. The
 * survivors shrink the pool and build its table anew, since a change may have reached
 * only some of them. The old communicators are never freed: late messages could arrive
 * on their successors. A death while the pool itself changes is beyond repair. */
#include "base/wait.h"
#include "job.h"
#include "platform/runtime.h"

#include <stdlib.h>
#include <string.h>

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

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

static void note_comms(dpm_job *job, dpm_fate fate)
{
    for (int handle = 0, unused = 0; handle < DPM_HANDLES && unused < UNUSED_HANDLES; handle++) {
        bool exists = comm_numbered(handle) != MPI_COMM_NULL;
        unused = exists ? 0 : unused + 1;
        if (!exists || job->fates[handle] != DPM_TO_SPARE)
            job->fates[handle] = exists ? fate : DPM_UNKNOWN;
    }
}

void dpm_note_comms(dpm_job *job)
{
    if (job->is_protected && !dpm_has_lost(job))
        note_comms(job, DPM_TO_REVOKE);
}

bool dpm_protect(dpm_job *job)
{
    job->is_protected = dpm_tolerates_faults();
    note_comms(job, DPM_TO_SPARE); /* they are older than the job, but for its own */
    MPI_Comm own[] = {job->pool, job->inner, job->comm};
    for (size_t i = 0; i < sizeof own / sizeof *own; i++)
        if (own[i] != MPI_COMM_NULL && MPI_Comm_c2f(own[i]) < DPM_HANDLES)
            job->fates[MPI_Comm_c2f(own[i])] = DPM_TO_REVOKE;
    return job->is_protected;
}

static bool is_revoked(MPI_Comm comm)
{
    int revoked = 0;
    return comm != MPI_COMM_NULL && MPIX_Comm_is_revoked(comm, &revoked) == MPI_SUCCESS && revoked;
}

bool dpm_has_lost(const dpm_job *job)
{
    if (!job->is_protected || job->pool == MPI_COMM_NULL)
        return false;
    MPI_Group failed;
    int count = 0, flag = 0;
    MPI_Iprobe(0, 0, MPI_COMM_SELF, &flag, MPI_STATUS_IGNORE); /* for the news to come in */
    if (MPIX_Comm_get_failed(job->pool, &failed) == MPI_SUCCESS) {
        MPI_Group_size(failed, &count);
        if (failed != MPI_GROUP_EMPTY)
            MPI_Group_free(&failed);
    }
    return count > 0 || is_revoked(job->pool) || is_revoked(job->inner);
}

/* Also those that the program has made: it may be waiting there for a survivor. A
 * spawn in the background has only an intercommunicator and one of a single process. */
static void revoke_all(dpm_job *job)
{
    MPIX_Comm_revoke(job->pool);
    for (int handle = 0; handle < DPM_HANDLES; handle++) {
        MPI_Comm comm = job->fates[handle] == DPM_TO_REVOKE ? comm_numbered(handle) : MPI_COMM_NULL;
        int inter = 0, size = 0;
        if (comm == MPI_COMM_NULL)
            continue;
        MPI_Comm_test_inter(comm, &inter);
        MPI_Comm_size(comm, &size);
        if (!inter && size > 1 && !is_revoked(comm))
            MPIX_Comm_revoke(comm);
    }
    note_comms(job, DPM_TO_SPARE);
    for (int i = 0; i < job->shared.process_count; i++)
        dpm_wake(&job->wakeup, &job->self, &job->processes[i]);
}

int dpm_survivors(MPI_Comm comm, MPI_Comm *survivors)
{
    DPM_TRY(DPM_MPI(MPIX_Comm_shrink(comm, survivors)));
    return DPM_MPI(MPI_Comm_set_errhandler(*survivors, MPI_ERRORS_RETURN));
}

#else

void dpm_note_comms(dpm_job *job)
{
    (void)job;
}

bool dpm_protect(dpm_job *job)
{
    return job->is_protected;
}

bool dpm_has_lost(const dpm_job *job)
{
    return job->is_protected;
}

static void revoke_all(dpm_job *job)
{
    (void)job;
}

int dpm_survivors(MPI_Comm comm, MPI_Comm *survivors)
{
    *survivors = comm;
    return dpm_fail(DPM_ERR_LOST, "this MPI cannot go on after a process has died");
}

#endif

/* Forget all that was under way. */
static void clear(dpm_job *job)
{
    job->state = DPM_PARKED;
    job->inner = job->comm = job->transit.comm = job->transit.old_inner = MPI_COMM_NULL;
    job->votes.request = job->comm_request = MPI_REQUEST_NULL;
    job->asker = -1;
    job->proposal_balance = 0;
    job->more_orders = job->has_news = job->news_sent = false;
    dpm_requests *lists[] = {&job->halos.receives, &job->halos.sends, &job->watch.sends};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        lists[i]->count = lists[i]->finished = 0;
    job->watch.sent = NULL; /* MPI may still read the buffers of the forgotten sends */
    job->comm_status = DPM_OK;
    dpm_free_texts(&job->backlog);
    dpm_clear_failure(job);
    job->self.rank = -1;
    job->self.has_closed = false;
}

int dpm_regroup(dpm_job *job)
{
    if (job->is_pool_changing || job->pool == MPI_COMM_NULL || job->state >= DPM_EXITED)
        return dpm_fail(DPM_ERR_LOST, "processes were joining or leaving the job");
    dpm_watch_stop(job);
    revoke_all(job);
    job->is_pool_changing = true;
    DPM_TRY(dpm_survivors(job->pool, &job->pool));
    clear(job);
    int generation = job->shared.generation, count = 0;
    MPI_Comm_size(job->pool, &count);
    MPI_Comm_rank(job->pool, &job->pool_rank);
    DPM_TRY(DPM_MPI(MPI_Allgather(&job->self, sizeof job->self, MPI_BYTE, job->processes,
                                  sizeof job->self, MPI_BYTE, job->pool)));
    if (job->processes[DPM_OWNER].id != DPM_OWNER)
        return dpm_fail(DPM_ERR_LOST, "the owner has died");
    DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &generation, 1, MPI_INT, MPI_MAX, job->pool)));
    DPM_TRY(dpm_broadcast(&job->shared.ticket, sizeof job->shared.ticket, DPM_OWNER, job->pool));
    DPM_TRY(dpm_share_hosts(job, job->pool));
    job->shared.generation = generation + 1;
    job->shared.process_count = count;
    job->size = 0;
    return DPM_OK;
}

int dpm_reopen(dpm_job *job, const int *ranks)
{
    for (int i = 0; i < job->shared.process_count; i++) {
        job->processes[i].rank = ranks[i];
        job->processes[i].has_served |= ranks[i] >= 0;
    }
    DPM_TRY(dpm_open_world(job));
    dpm_note_comms(job);
    if (job->self.rank >= 0)
        dpm_begin_generation(job);
    job->is_pool_changing = false;
    return DPM_OK;
}
