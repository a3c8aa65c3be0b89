#include "platform/runtime.h"

#include "base/error.h"
#include "platform/defaults.h"
#include "platform/progress.h"
#include "platform/settings.h"
#include "platform/workarounds.h"

#include <stdio.h>
#include <stdlib.h>

void dpm_configure(void)
{
    dpm_adopt_settings();
}

int dpm_init(int *argc, char ***argv)
{
    int initialised = 0, provided = 0;
    dpm_configure();
    MPI_Initialized(&initialised);
    if (initialised)
        return DPM_OK;
    dpm_show_defaults();
    int status = DPM_MPI(MPI_Init_thread(argc, argv, MPI_THREAD_MULTIPLE, &provided));
    dpm_hide_settings();
    return status;
}

/* A C program's own spawns need the settings of their parent. These two stand in for MPI's, as its
 * profiling interface allows. */
__attribute__((weak)) int MPI_Comm_spawn(const char *command, char *argv[], int maxprocs,
                                         MPI_Info info, int root, MPI_Comm comm,
                                         MPI_Comm *intercomm, int array_of_errcodes[])
{
    dpm_show_settings();
    int status =
        PMPI_Comm_spawn(command, argv, maxprocs, info, root, comm, intercomm, array_of_errcodes);
    dpm_hide_settings();
    return status;
}

__attribute__((weak)) int
MPI_Comm_spawn_multiple(int count, char *array_of_commands[], char **array_of_argv[],
                        const int array_of_maxprocs[], const MPI_Info array_of_info[], int root,
                        MPI_Comm comm, MPI_Comm *intercomm, int array_of_errcodes[])
{
    dpm_show_settings();
    int status =
        PMPI_Comm_spawn_multiple(count, array_of_commands, array_of_argv, array_of_maxprocs,
                                 array_of_info, root, comm, intercomm, array_of_errcodes);
    dpm_hide_settings();
    return status;
}

int dpm_open_port(char port[DPM_PORT_BYTES])
{
    char room[16];
    MPI_Info info;
    snprintf(room, sizeof room, "%d", DPM_PORT_BYTES);
    MPI_Info_create(&info);
    if (dpm_uses(DPM_LONG_PORTS))
        MPI_Info_set(info, "port_name_size", room);
    int status = DPM_MPI(MPI_Open_port(info, port));
    MPI_Info_free(&info);
    return status;
}

/* Runs at the start of MPI_Finalize. If two or more communicators that span
 * spawns were never freed, Open MPI would go on to exchange messages with all
 * their members, and hang on those that have exited or are still computing. */
static int before_finalize(MPI_Comm comm, int key, void *value, void *extra)
{
    (void)comm, (void)key, (void)value, (void)extra;
    int *spanning = dpm_mpi_symbol("ompi_comm_num_dyncomm");
    if (spanning && dpm_uses(DPM_UNFREED_COMMS))
        *spanning = 0;
    dpm_await_departures(); /* a singleton's exit takes its runtime from under them */
    return MPI_SUCCESS;
}

void dpm_prepare_for_spawns(void)
{
    static bool prepared;
    if (prepared)
        return;
    prepared = true;

    /* The launcher did not count the spawns, which may outnumber the cores. */
    if (dpm_uses(DPM_YIELD) && dpm_may_yield())
        dpm_yield_when_crowded();
    if (dpm_may_share_memory())
        dpm_share_memory_with_spawns();

    int key = MPI_KEYVAL_INVALID;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, before_finalize, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    MPI_Comm_free_keyval(&key);
}

bool dpm_has_fault_tolerance(void)
{
    return dpm_mpi_symbol("ompi_ftmpi_enabled") != NULL;
}

bool dpm_tolerates_faults(void)
{
    const bool *is_enabled = dpm_mpi_symbol("ompi_ftmpi_enabled");
    return is_enabled && *is_enabled;
}

static double read_seconds(const char *name, double otherwise)
{
    const char *text = getenv(name);
    double seconds = text ? strtod(text, NULL) : 0;
    return seconds > 0 ? seconds : otherwise;
}

double dpm_spawn_seconds(void)
{
    return read_seconds("DPM_SPAWN_TIMEOUT", 120);
}

double dpm_grace_seconds(void)
{
    return read_seconds("DPM_GRACE", 10);
}
