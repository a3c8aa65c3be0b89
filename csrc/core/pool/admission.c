/* Adding a ready batch to the pool, in two halves. Connecting takes some 10 ms, so
 * where the world is not waiting for it, every process does that in a thread.
 * Admitting then only replaces the pool communicator and copies the table.
 *
 * Connecting through MPI_Intercomm_create instead of accept hangs on Open MPI 5. */
#include "base/private_comm.h"
#include "base/transfer.h"
#include "base/wait.h"
#include "platform/connect.h"
#include "platform/runtime.h"
#include "pool/private.h"

#include <stdio.h>
#include <stdlib.h>

/* Open MPI opens a TCP connection at a pair's first message, which can take 10 ms.
 * Get that over with for near ranks, and for those that collectives pair up. */
static int open_connections(MPI_Comm comm)
{
    enum { NEAR = 8 };
    int rank, size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    for (int distance = 1; distance <= size / 2; distance += distance < NEAR ? 1 : distance)
        DPM_TRY(DPM_MPI(MPI_Sendrecv(NULL, 0, MPI_BYTE, (rank + distance) % size, DPM_TAG_WELCOME,
                                     NULL, 0, MPI_BYTE, (rank + size - distance) % size,
                                     DPM_TAG_WELCOME, comm, MPI_STATUS_IGNORE)));
    return DPM_OK;
}

int dpm_align_pool(MPI_Comm comm, dpm_clock_model own, dpm_clock_model **clocks)
{
    int size, rounds;
    MPI_Comm_size(comm, &size);
    *clocks = malloc((size_t)size * sizeof **clocks);
    if (!*clocks)
        return dpm_no_memory();
    return dpm_align_clocks(comm, DPM_TAG_ALIGN, (dpm_source){0}, 0, own, *clocks, &rounds);
}

static int merge(MPI_Comm *bridge, bool is_newcomer, dpm_admission *admission)
{
    DPM_TRY(DPM_MPI(MPI_Intercomm_merge(*bridge, is_newcomer, &admission->merged)));
    MPI_Comm_set_errhandler(admission->merged, MPI_ERRORS_RETURN);
    DPM_TRY(open_connections(admission->merged));
    DPM_TRY(dpm_align_pool(admission->merged, admission->clock, &admission->clocks));
    DPM_TRY(DPM_MPI(MPI_Barrier(admission->merged)));
    return DPM_MPI(MPI_Comm_disconnect(bridge));
}

static int accept_batch(dpm_admission *admission)
{
    char port[DPM_PORT_BYTES] = "";
    MPI_Comm bridge;
    if (admission->batch) {
        DPM_TRY(dpm_open_port(port));
        DPM_TRY(dpm_batch_tell(admission->batch, port));
    }
    dpm_connect_across_hosts(admission->across_hosts);
    int status = DPM_MPI(MPI_Comm_accept(port, MPI_INFO_NULL, DPM_OWNER, admission->pool, &bridge));
    dpm_connect_across_hosts(false);
    DPM_TRY(status);
    DPM_TRY(merge(&bridge, false, admission));
    if (admission->batch) {
        MPI_Close_port(port);
        dpm_batch_free(admission->batch);
    }
    return DPM_OK;
}

/* An error's message is its thread's own, so it is copied for dpm_finish_admission. */
static void connect_and_report(dpm_pool *pool)
{
    dpm_admission *admission = &pool->admission;
    pool->comms_in_making++;
    admission->status = accept_batch(admission);
    pool->comms_in_making--;
    if (admission->status != DPM_OK)
        snprintf(admission->message, sizeof admission->message, "%s", dpm_error_message());
    admission->connected = true;
}

static void *connect_batch(void *subject)
{
    dpm_pool *pool = subject;
    connect_and_report(pool);
    dpm_wakeup_send(&pool->wakeup, &pool->wakeup.address);
    return NULL;
}

int dpm_start_admission(dpm_pool *pool, bool in_background)
{
    dpm_admission *admission = &pool->admission;
    dpm_prepare_for_spawns();
    admission->started = pool->is_changing = true;
    admission->connected = false;
    admission->pool = pool->comm;
    admission->across_hosts = pool->table.host_count > 1;
    admission->clock = pool->self.clock;
    admission->threaded = in_background && dpm_has_threads() &&
                          pthread_create(&admission->thread, NULL, connect_batch, pool) == 0;
    if (admission->threaded)
        return DPM_OK;
    connect_and_report(pool);
    return admission->status;
}

/* Make the merged communicator the pool's, and copy the owner's table to everyone. */
static int adopt(dpm_pool *pool)
{
    dpm_table *table = &pool->table;
    free(pool->admission.clocks);
    pool->admission.clocks = NULL;
    dpm_free_comm(&pool->comm);
    pool->comm = pool->admission.merged;
    MPI_Comm_rank(pool->comm, &pool->rank);
    struct {
        dpm_table table;
        bool more_orders;
    } view = {*table, pool->more_orders};
    DPM_TRY(dpm_broadcast(&view, sizeof view, DPM_OWNER, pool->comm));
    size_t bytes = (size_t)view.table.process_count * sizeof *table->processes;
    view.table.hosts = table->hosts; /* the owner's pointers mean nothing here */
    view.table.members = table->members;
    view.table.processes = realloc(table->processes, bytes);
    if (!view.table.processes)
        return dpm_no_memory();
    *table = view.table;
    pool->more_orders = view.more_orders;
    DPM_TRY(dpm_broadcast(table->processes, bytes, DPM_OWNER, pool->comm));
    DPM_TRY(dpm_share_hosts(pool));
    pool->is_changing = false;
    return dpm_index_pool(pool);
}

int dpm_finish_admission(dpm_pool *pool)
{
    dpm_admission *admission = &pool->admission;
    if (admission->threaded)
        pthread_join(admission->thread, NULL);
    admission->started = false;
    if (admission->status != DPM_OK)
        return dpm_fail(admission->status, "new processes could not be connected to the job: %s",
                        admission->message);
    for (int i = 0; dpm_is_owner(pool) && i < admission->count; i++) {
        int rank = pool->table.process_count++;
        pool->table.processes[rank].clock = admission->clocks[rank];
        DPM_TRY(DPM_MPI(MPI_Send(NULL, 0, MPI_BYTE, rank, DPM_TAG_WELCOME, admission->merged)));
        dpm_wake(&pool->wakeup, &pool->self, &pool->table.processes[rank]);
    }
    return adopt(pool);
}

int dpm_seek_admission(dpm_pool *pool, const char *port)
{
    MPI_Comm bridge;
    pool->admission.clock = pool->self.clock;
    dpm_connect_across_hosts(pool->admission.across_hosts);
    int status = DPM_MPI(MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &bridge));
    dpm_connect_across_hosts(false);
    DPM_TRY(status);
    DPM_TRY(merge(&bridge, true, &pool->admission));
    MPI_Comm merged = pool->admission.merged;
    DPM_TRY(DPM_MPI(MPI_Comm_disconnect(&pool->parent)));
    dpm_expected welcome = {.comm = merged, .source = DPM_OWNER, .tag = DPM_TAG_WELCOME};
    DPM_TRY(dpm_wait(&(dpm_waiting){.test = dpm_test_arrival,
                                    .subject = &welcome,
                                    .patience = DPM_SLEEP,
                                    .wakeup = &pool->wakeup}));
    DPM_TRY(
        DPM_MPI(MPI_Recv(NULL, 0, MPI_BYTE, DPM_OWNER, welcome.tag, merged, MPI_STATUS_IGNORE)));
    return adopt(pool);
}
