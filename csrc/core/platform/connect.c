#include "platform/connect.h"

#include "platform/imports.h"
#include "platform/library.h"
#include "platform/workarounds.h"

#include <pthread.h>
#include <stdint.h>
#include <string.h>

/* As in PMIx's stable ABI, whose headers not every Open MPI installs. */
typedef struct {
    char job[256];
    uint32_t rank;
} pmix_process;
static const uint32_t all_ranks = UINT32_MAX - 1;
typedef int pmix_collective(const pmix_process *, size_t, const void *, size_t);

static struct {
    pmix_collective *connect, *fence;
    int (*get)(const pmix_process *, const char *, const void *, size_t, void **);
    void (*free_values)(void *, size_t);
} pmix;

static _Thread_local bool is_across;
static bool is_diverted;

static int diverted_connect(const pmix_process *processes, size_t count, const void *options,
                            size_t option_count)
{
    if (!is_across)
        return pmix.connect(processes, count, options, option_count);
    int status = pmix.fence(processes, count, options, option_count);
    /* Open MPI looks for who shares this host only in the process's own store. If some found it
     * there and others did not, they would choose different collectives. */
    for (size_t i = 0; i < count && status == 0; i++) {
        pmix_process job = processes[i];
        void *peers = NULL;
        job.rank = all_ranks;
        if ((i == 0 || strcmp(job.job, processes[i - 1].job) != 0) &&
            pmix.get(&job, "pmix.lpeers", NULL, 0, &peers) == 0 && pmix.free_values)
            pmix.free_values(peers, 1);
    }
    return status;
}

static void divert(void)
{
    *(void **)&pmix.connect = dpm_mpi_symbol("PMIx_Connect");
    *(void **)&pmix.fence = dpm_mpi_symbol("PMIx_Fence");
    *(void **)&pmix.get = dpm_mpi_symbol("PMIx_Get");
    *(void **)&pmix.free_values = dpm_mpi_symbol("PMIx_Value_free");
    const char *libraries[] = {dpm_mpi_path(), "/libopen_mpi"}; /* the second from version 6 on */
    for (int i = 0; i < 2 && pmix.connect && pmix.fence && pmix.get; i++)
        if (libraries[i][0])
            is_diverted |=
                dpm_divert(libraries[i], "PMIx_Connect", (dpm_function *)diverted_connect);
}

bool dpm_can_connect_across_hosts(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!dpm_uses(DPM_CONNECT_BY_FENCE))
        return true;
    pthread_once(&once, divert);
    return is_diverted;
}

void dpm_connect_across_hosts(bool across)
{
    is_across = across && dpm_can_connect_across_hosts();
}
