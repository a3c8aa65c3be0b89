/* The pool's communicator, and those of its parts. Intracommunicators are freed, never
 * disconnected: MPI_Comm_disconnect hangs on a merged one (open-mpi/ompi#12004). */
#include "base/private_comm.h"
#include "base/transfer.h"
#include "platform/runtime.h"
#include "pool/private.h"

#include <stdlib.h>

int dpm_index_pool(dpm_pool *pool)
{
    DPM_TRY(dpm_index_table(&pool->table));
    pool->self = pool->table.processes[pool->rank];
    return DPM_OK;
}

int dpm_create_among(dpm_pool *pool, const int *pool_ranks, int count, MPI_Comm *comm)
{
    MPI_Group all, group;
    DPM_TRY(DPM_MPI(MPI_Comm_group(pool->comm, &all)));
    MPI_Group_incl(all, count, pool_ranks, &group);
    dpm_note_comms(pool); /* which forgets those just freed, whose handles come next */
    pool->comms_in_making++;
    int status = DPM_MPI(MPI_Comm_create_group(pool->comm, group, DPM_TAG_CREATE, comm));
    pool->comms_in_making--;
    MPI_Group_free(&group);
    MPI_Group_free(&all);
    if (status == DPM_OK)
        MPI_Comm_set_errhandler(*comm, MPI_ERRORS_RETURN);
    else
        *comm = MPI_COMM_NULL;
    dpm_note_comms(pool);
    return status;
}

int dpm_share_hosts(dpm_pool *pool)
{
    size_t bytes = (size_t)pool->table.host_count * sizeof *pool->table.hosts;
    dpm_host *hosts = realloc(pool->table.hosts, bytes + 1);
    if (!hosts)
        return dpm_no_memory();
    pool->table.hosts = hosts;
    return bytes ? dpm_broadcast(hosts, bytes, DPM_OWNER, pool->comm) : DPM_OK;
}

static int note_exit(const dpm_pool *pool, const dpm_process *process)
{
    if (process->launch_rank < 0) {
        if (pool->self.launch_rank >= 0 && process->site == pool->self.site)
            dpm_note_departure(process->pid);
        return DPM_OK;
    }
    if (pool->self.launch_rank < 0)
        return DPM_OK;
    dpm_allow_early_exit();
    dpm_recheck_private_comms();
    return dpm_note_launch_exit(process->launch_rank);
}

static int keep_staying(dpm_pool *pool, const int *exits, MPI_Comm *smaller)
{
    dpm_table *table = &pool->table;
    int kept = 0, *staying = malloc((size_t)table->process_count * sizeof *staying);
    if (!staying)
        return dpm_no_memory();
    for (int i = 0; i < table->process_count; i++) {
        if (!exits[i]) {
            table->processes[kept] = table->processes[i];
            staying[kept++] = i;
        }
    }
    table->process_count = kept;
    int status = dpm_create_among(pool, staying, kept, smaller);
    free(staying);
    DPM_TRY(status);
    MPI_Comm_rank(*smaller, &pool->rank);
    return dpm_index_pool(pool);
}

int dpm_drop_exits(dpm_pool *pool, const int *exits)
{
    for (int i = 0; i < pool->table.process_count; i++) {
        if (exits[i]) {
            DPM_TRY(note_exit(pool, &pool->table.processes[i]));
            pool->table.processes[i].id = -1;
        }
    }
    pool->is_changing = true;
    MPI_Comm smaller = MPI_COMM_NULL;
    if (!exits[pool->rank])
        DPM_TRY(keep_staying(pool, exits, &smaller));
    dpm_free_comm(&pool->comm);
    pool->comm = smaller;
    pool->is_changing = false;
    return DPM_OK;
}
