/* How many processes a job may have at once, so that a slip does not swamp its hosts. */
#include "job.h"

#include <inttypes.h>
#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PROCESSES_PER_CORE = 64 };

/* A launcher may have bound this process to one core, so the parent's count too. */
static int count_cores(void)
{
    cpu_set_t own, parents;
    if (sched_getaffinity(0, sizeof own, &own) != 0)
        return (int)sysconf(_SC_NPROCESSORS_ONLN);
    if (sched_getaffinity(getppid(), sizeof parents, &parents) == 0)
        CPU_OR(&own, &own, &parents);
    return CPU_COUNT(&own);
}

static int read_setting(int64_t *allowed)
{
    const char *text = getenv("DPM_MAX_SIZE");
    *allowed = text ? strtoll(text, NULL, 10) : 0;
    if (text && (*allowed < 1 || text[strspn(text, "0123456789")]))
        return dpm_fail(DPM_ERR_ARGUMENT, "DPM_MAX_SIZE must be a positive integer, not '%s'",
                        text);
    return DPM_OK;
}

static int64_t greater(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

int dpm_set_process_limit(dpm_job *job, int64_t wanted)
{
    struct {
        int64_t cores, allowed, wanted, problem;
    } most = {.cores = count_cores(), .wanted = wanted};
    int problem = read_setting(&most.allowed);
    most.problem = problem;
    DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &most, sizeof most / sizeof(int64_t), MPI_INT64_T,
                                  MPI_MAX, job->pool)));
    if (most.problem != DPM_OK)
        return dpm_share_error(job->pool, problem);
    int64_t slots = 0; /* at least one for each launch process */
    for (int site = 0; site < job->shared.host_count; site++)
        slots += job->hosts[site].slots;
    /* A host without a process cannot be asked, so each counts as the largest. */
    job->shared.cores = (int)most.cores * job->shared.host_count;
    int64_t limit = (int64_t)PROCESSES_PER_CORE * job->shared.cores;
    limit = greater(limit, greater(slots, most.allowed));
    job->shared.process_limit = limit < INT_MAX ? (int)limit : INT_MAX;
    return dpm_check_process_count(job, most.wanted);
}

int dpm_check_process_count(const dpm_job *job, int64_t count)
{
    if (count <= job->shared.process_limit)
        return DPM_OK;
    return dpm_fail(DPM_ERR_ARGUMENT,
                    "%" PRId64 " processes are above the limit of %d for %d cores. If you mean "
                    "it, start the job with DPM_MAX_SIZE=%" PRId64 " in the environment",
                    count, job->shared.process_limit, job->shared.cores, count);
}
