#include "base/alike.h"

#include "base/error.h"
#include "base/hash.h"

#include <inttypes.h>
#include <string.h>

int dpm_require_alike(MPI_Comm comm, int problem, const dpm_signature *signature)
{
    /* The greatest complement gives the least value. Some MPIs compare all integers as signed. */
    struct {
        int64_t first_problem, call[2], arguments[DPM_MOST_ALIKE][2];
    } most;
    int rank;
    MPI_Comm_rank(comm, &rank);
    most.first_problem = problem == DPM_OK ? INT64_MIN : -rank;
    most.call[0] = (int64_t)dpm_hash(signature->call, strlen(signature->call), 1);
    most.call[1] = ~most.call[0];
    for (int i = 0; i < DPM_MOST_ALIKE; i++) {
        most.arguments[i][0] = (int64_t)signature->arguments[i].value;
        most.arguments[i][1] = ~most.arguments[i][0];
    }
    DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &most, sizeof most / sizeof(int64_t), MPI_INT64_T,
                                  MPI_MAX, comm)));
    if (most.first_problem != INT64_MIN)
        return dpm_share_error_of(comm, (int)-most.first_problem, problem);
    if (most.call[0] != ~most.call[1])
        return dpm_fail(DPM_ERR_USAGE,
                        "this process is at %s, but another is at a different call. All must make "
                        "the same calls in the same order",
                        signature->call);
    for (int i = 0; i < DPM_MOST_ALIKE; i++)
        if (most.arguments[i][0] != ~most.arguments[i][1])
            return dpm_fail(DPM_ERR_ARGUMENT,
                            "processes passed different arguments to %s: %s is %" PRId64
                            " on one, but %" PRId64 " on another",
                            signature->call, signature->arguments[i].name, ~most.arguments[i][1],
                            most.arguments[i][0]);
    return DPM_OK;
}
