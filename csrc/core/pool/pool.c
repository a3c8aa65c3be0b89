/* The communicators of a job. Intracommunicators are freed, never disconnected:
 * MPI_Comm_disconnect hangs on a merged one (open-mpi/ompi#12004). */
#include "base/private_comm.h"
#include "job.h"
#include "platform/runtime.h"

#include <stdlib.h>
#include <string.h>

static int compare_id(const void *id, const void *process)
{
    return *(const int *)id - ((const dpm_process *)process)->id;
}

int dpm_pool_rank_of(const dpm_job *job, int id)
{
    /* Ids rise with the pool rank. */
    const dpm_process *found =
        bsearch(&id, job->processes, (size_t)job->shared.process_count, sizeof *found, compare_id);
    return found ? (int)(found - job->processes) : -1;
}

/* Collective over those pool ranks alone, so that the parked can sleep on. */
static int create_among(dpm_job *job, const int *pool_ranks, int count, MPI_Comm *comm)
{
    MPI_Group pool, group;
    DPM_TRY(DPM_MPI(MPI_Comm_group(job->pool, &pool)));
    MPI_Group_incl(pool, count, pool_ranks, &group);
    dpm_note_comms(job); /* which forgets those just freed, whose handles come next */
    int status = DPM_MPI(MPI_Comm_create_group(job->pool, group, DPM_TAG_CREATE, comm));
    MPI_Group_free(&group);
    MPI_Group_free(&pool);
    if (status == DPM_OK)
        MPI_Comm_set_errhandler(*comm, MPI_ERRORS_RETURN);
    else
        *comm = MPI_COMM_NULL;
    dpm_note_comms(job);
    return status;
}

int dpm_index_world(dpm_job *job)
{
    int *world = realloc(job->world, (size_t)job->shared.process_count * sizeof *world);
    if (!world)
        return dpm_no_memory();
    job->world = world;
    job->size = 0;
    for (int i = job->shared.process_count - 1; i >= 0; i--) {
        job->hosts[job->processes[i].site].first_process = i;
        if (job->processes[i].rank >= 0) {
            world[job->processes[i].rank] = i;
            job->size++;
        }
    }
    job->self = job->processes[job->pool_rank];
    return DPM_OK;
}

/* The program's communicator is made while the data moves. */
static int start_world(dpm_job *job)
{
    DPM_TRY(dpm_index_world(job));
    if (job->self.rank < 0)
        return DPM_OK;
    DPM_TRY(create_among(job, job->world, job->size, &job->inner));
    return DPM_MPI(MPI_Comm_idup(job->inner, &job->comm, &job->comm_request));
}

int dpm_finish_world(dpm_job *job)
{
    if (job->comm_status != DPM_OK) /* dpm_job_comm met it, and could not return it */
        return dpm_fail(job->comm_status, "the new world's communicator could not be made");
    if (job->comm_request == MPI_REQUEST_NULL)
        return DPM_OK;
    job->comm_status = DPM_MPI(MPI_Wait(&job->comm_request, MPI_STATUS_IGNORE));
    if (job->comm_status != DPM_OK) {
        job->comm = MPI_COMM_NULL;
        job->comm_request = MPI_REQUEST_NULL;
        return job->comm_status;
    }
    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
    MPI_Comm_set_errhandler(job->comm, handler);
    MPI_Errhandler_free(&handler);
    dpm_note_comms(job);
    return DPM_OK;
}

int dpm_open_world(dpm_job *job)
{
    DPM_TRY(start_world(job));
    return dpm_finish_world(job);
}

/* Give the new ranks, and list the old members and then the joiners. */
static int renumber(dpm_job *job, const dpm_assignment *roles, int count, int *passengers)
{
    dpm_transit *transit = &job->transit;
    transit->size = transit->old_size = job->size;
    memcpy(passengers, job->world, (size_t)job->size * sizeof *passengers);
    for (int i = 0; i < count; i++) {
        job->processes[roles[i].pool_rank].rank = roles[i].role == DPM_JOINS ? 0 : -1;
        if (roles[i].role == DPM_JOINS)
            passengers[transit->size++] = roles[i].pool_rank;
        transit->has_exits |= roles[i].role == DPM_EXITS;
        transit->exiting |= roles[i].role == DPM_EXITS && roles[i].pool_rank == job->pool_rank;
    }
    transit->new_ranks = malloc((size_t)transit->size * sizeof *transit->new_ranks);
    if (!transit->new_ranks)
        return dpm_no_memory();
    for (int i = 0, next = 0; i < transit->size; i++) {
        dpm_process *process = &job->processes[passengers[i]];
        process->has_served = true;
        transit->new_ranks[i] = process->rank = process->rank < 0 ? -1 : next++;
    }
    return DPM_OK;
}

static int switch_world(dpm_job *job, const int *passengers)
{
    dpm_transit *transit = &job->transit;
    bool was_member = job->self.rank >= 0;
    dpm_watch_stop(job);
    MPI_Status stray;
    if (job->comm != MPI_COMM_NULL && dpm_drop_strays(job->comm, &stray) > 0)
        dpm_warn(job,
                 "a message from rank %d with tag %d was not received before the world "
                 "changed, and was dropped",
                 stray.MPI_SOURCE, stray.MPI_TAG);
    dpm_free_comm(&job->comm);
    transit->old_inner = job->inner;
    job->inner = MPI_COMM_NULL;
    /* Open MPI makes one communicator at a time, and across hosts a first collective makes some.
     * After a death, none may be half made. */
    bool may_overlap = job->shared.host_count == 1 && !job->is_protected && !transit->has_exits;
    DPM_TRY(start_world(job));
    if (!may_overlap || (transit->size != job->size && transit->size != transit->old_size))
        DPM_TRY(dpm_finish_world(job));
    if (!was_member && job->self.rank < 0)
        return DPM_OK;
    job->state = DPM_MOVING;
    if (transit->size == job->size)
        transit->comm = job->inner;
    else if (transit->size == transit->old_size)
        transit->comm = transit->old_inner;
    else
        return create_among(job, passengers, transit->size, &transit->comm);
    return DPM_OK;
}

static int note_exit(const dpm_job *job, const dpm_process *process)
{
    if (process->launch_rank < 0) {
        if (job->self.launch_rank >= 0 && process->site == job->self.site)
            dpm_note_departure(process->pid);
        return DPM_OK;
    }
    if (job->self.launch_rank < 0)
        return DPM_OK;
    dpm_allow_early_exit();
    dpm_recheck_private_comms();
    return dpm_note_launch_exit(process->launch_rank);
}

static int drop_exits(dpm_job *job, const dpm_assignment *roles, int count, int *staying)
{
    for (int i = 0; i < count; i++) {
        if (roles[i].role == DPM_EXITS) {
            DPM_TRY(note_exit(job, &job->processes[roles[i].pool_rank]));
            job->processes[roles[i].pool_rank].id = -1;
        }
    }
    job->is_pool_changing = true;
    MPI_Comm smaller = MPI_COMM_NULL;
    int kept = 0;
    if (!job->transit.exiting) {
        for (int i = 0; i < job->shared.process_count; i++) {
            if (job->processes[i].id >= 0) {
                job->processes[kept] = job->processes[i];
                staying[kept++] = i;
            }
        }
        job->shared.process_count = kept;
        DPM_TRY(create_among(job, staying, kept, &smaller));
        MPI_Comm_rank(smaller, &job->pool_rank);
        DPM_TRY(dpm_index_world(job));
    }
    dpm_free_comm(&job->pool);
    job->pool = smaller;
    job->is_pool_changing = false;
    if (job->transit.exiting && job->state == DPM_PARKED)
        job->state = DPM_EXITED;
    return DPM_OK;
}

static int reassign(dpm_job *job, const dpm_assignment *roles, int count, bool by_notice,
                    int *scratch)
{
    free(job->transit.new_ranks);
    job->transit = (dpm_transit){.comm = MPI_COMM_NULL, .old_inner = MPI_COMM_NULL};
    job->shared.generation++;
    DPM_TRY(renumber(job, roles, count, scratch));
    if (by_notice && job->transit.has_exits)
        DPM_TRY(dpm_flush_proposals(job));
    DPM_TRY(switch_world(job, scratch));
    return job->transit.has_exits ? drop_exits(job, roles, count, scratch) : DPM_OK;
}

int dpm_reassign(dpm_job *job, const dpm_assignment *roles, int count, bool by_notice)
{
    int *scratch = malloc((size_t)job->shared.process_count * sizeof *scratch);
    int status = scratch ? reassign(job, roles, count, by_notice, scratch) : dpm_no_memory();
    free(scratch);
    return status;
}

int dpm_job_commit(dpm_job *job, uint64_t *bytes_moved)
{
    DPM_TRY(dpm_require_state(job, DPM_MOVING, __func__));
    dpm_transit *transit = &job->transit;
    DPM_TRY(dpm_finish_world(job));
    if (transit->has_exits) /* nobody exits before its data has arrived */
        DPM_TRY(DPM_MPI(MPI_Barrier(transit->comm)));
    if (transit->comm != job->inner && transit->comm != transit->old_inner)
        dpm_free_comm(&transit->comm);
    transit->comm = MPI_COMM_NULL;
    dpm_free_comm(&transit->old_inner);
    if (bytes_moved)
        *bytes_moved = transit->bytes_moved;
    if (job->self.rank >= 0) {
        dpm_begin_generation(job);
        return DPM_OK;
    }
    dpm_give_up_requests(job, false);
    job->state = transit->exiting ? DPM_EXITED : DPM_PARKED;
    return DPM_OK;
}
