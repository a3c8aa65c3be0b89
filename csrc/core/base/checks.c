#include "base/checks.h"

#include "base/error.h"

/* These describe the process, so they outlive every job. */
static MPI_Group exited_launchers;
static bool has_exited_launchers;

int dpm_require_mpi(void)
{
    int initialised = 0, finalised = 0;
    MPI_Initialized(&initialised);
    MPI_Finalized(&finalised);
    if (initialised && !finalised)
        return DPM_OK;
    return dpm_fail(DPM_ERR_USAGE, "MPI is %s", finalised ? "finalised" : "not initialised");
}

static bool holds_exited_launcher(MPI_Comm comm)
{
    MPI_Group group, gone;
    int count = 0;
    if (!has_exited_launchers)
        return false;
    MPI_Comm_group(comm, &group);
    MPI_Group_intersection(group, exited_launchers, &gone);
    MPI_Group_size(gone, &count);
    if (count > 0)
        MPI_Group_free(&gone);
    MPI_Group_free(&group);
    return count > 0;
}

int dpm_require_intracomm(MPI_Comm comm)
{
    int inter = 0;
    DPM_TRY(dpm_require_mpi());
    if (comm == MPI_COMM_NULL)
        return dpm_fail(DPM_ERR_ARGUMENT, "the communicator is null: it was freed, or this "
                                          "process is not in it");
    DPM_TRY(DPM_MPI(MPI_Comm_test_inter(comm, &inter)));
    if (inter)
        return dpm_fail(DPM_ERR_ARGUMENT, "dpm needs an intracommunicator; merge this "
                                          "intercommunicator first");
    if (holds_exited_launcher(comm))
        return dpm_fail(DPM_ERR_USAGE, "some processes of this communicator exited when they left "
                                       "an earlier job; let them park (leavers=\"auto\") instead");
    return DPM_OK;
}

int dpm_note_launch_exit(int world_rank)
{
    MPI_Group world, one, all;
    DPM_TRY(DPM_MPI(PMPI_Comm_group(MPI_COMM_WORLD, &world)));
    MPI_Group_incl(world, 1, &world_rank, &one);
    MPI_Group_union(has_exited_launchers ? exited_launchers : MPI_GROUP_EMPTY, one, &all);
    if (has_exited_launchers)
        MPI_Group_free(&exited_launchers);
    exited_launchers = all;
    has_exited_launchers = true;
    MPI_Group_free(&one);
    MPI_Group_free(&world);
    return DPM_OK;
}

bool dpm_has_threads(void)
{
    int provided = 0;
    MPI_Query_thread(&provided);
    return provided == MPI_THREAD_MULTIPLE;
}
