#include "platform/workarounds.h"

#include "platform/library.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef MPICH_VERSION
enum { HAS_MPICHS_HEADER = 1 };
#else
enum { HAS_MPICHS_HEADER = 0 };
#endif

/* Which of MPICH and the libraries made from it have a fault. */
typedef enum { NO_KIN, ALL_KIN, INTEL_MPI } kin_of_mpich;

static const struct {
    const char *name;
    int first_open_mpi, last_open_mpi; /* major versions, or 0 for none */
    kin_of_mpich kin;
    const char *text; /* the fault, and then what dpm does */
} table[DPM_WORKAROUND_COUNT] = {
    [DPM_EARLY_EXIT] = {"early-exit", 4, 6, NO_KIN,
                        "MPI_Finalize waits for the whole launch or batch. Sets "
                        "ompi_async_mpi_finalize, so that a leaver can exit."},
    [DPM_PARK_UNDER_UCX] =
        {"park-under-ucx", 4, 6, NO_KIN,
         "UCX spins in MPI_Finalize until the whole launch or batch comes. Makes leavers park."},
    [DPM_UNFREED_COMMS] = {"unfreed-comms", 4, 6, NO_KIN,
                           "MPI_Finalize hangs on unfreed communicators that span spawns. Clears "
                           "ompi_comm_num_dyncomm as it begins."},
    [DPM_AWAIT_LEAVERS] = {"await-leavers", 4, 6, ALL_KIN,
                           "A spawn, or the owner's end, can hang or cut short a process that is "
                           "finalising. Waits for leavers to go."},
    [DPM_LEAVER_STATUS] = {"leaver-status", 4, 6, ALL_KIN,
                           "A launcher ends the job at any non-zero exit status. Prints a leaver's "
                           "status, and replaces it with 0."},
    [DPM_YIELD] = {"yield", 4, 6, NO_KIN,
                   "Spawns can outnumber the cores, and MPI goes on spinning. Turns on yielding at "
                   "the first spawn, and thins out its calls of sched_yield on a free core."},
    [DPM_SHARED_MEMORY] = {"shared-memory", 4, 5, NO_KIN,
                           "Spawned processes talk by TCP even within a host. Redirects that "
                           "transport's imports of readv, writev and libevent to shared memory."},
    [DPM_UCX_ADDRESS] = {"ucx-address", 5, 5, NO_KIN,
                         "UCX gives spawned processes an address without shared memory. On one "
                         "host, redirects ucp_worker_query to ask for the whole address."},
    [DPM_CONNECT_BY_FENCE] = {"connect-by-fence", 5, 6, NO_KIN,
                              "The second spawn across hosts fails in PMIx_Connect. Redirects that "
                              "import to PMIx_Fence for dpm's own connections."},
    [DPM_HANGUP_STATUS] = {"hangup-status", 5, 5, NO_KIN,
                           "A process whose TCP peer has gone aborts with status 14. Replaces that "
                           "handler with one that aborts with 1."},
    [DPM_SITE_FOLDER] = {"site-folder", 4, 6, NO_KIN,
                         "No call gives the folder of the site's settings before MPI_Init. Opens "
                         "the library's installdirs framework."},
    [DPM_INTERPOSER] = {"interposer", 4, 6, ALL_KIN,
                        "MPI takes settings only from the environment. Hears of MPI_Init and of "
                        "spawns, to set them only then."},
    [DPM_OWN_LAUNCHER] = {"own-launcher", 5, 6, ALL_KIN,
                          "A process without a launcher runs the first one on PATH. Puts the "
                          "library's own first for that moment."},
    [DPM_FORWARD_OUTPUT] = {"forward-output", 5, 5, NO_KIN,
                            "Without a launcher, the output of all spawns but the first is lost. "
                            "Redirects PMIx_Spawn, to ask for it each time."},
    [DPM_SHIELD_DAEMONS] = {"shield-daemons", 4, 6, NO_KIN,
                            "A daemon kills its ranks at Slurm's SIGTERM. Starts the daemons with "
                            "that signal blocked."},
    [DPM_HOLD_OUTPUT] = {"hold-output", 5, 6, NO_KIN,
                         "A spawn hangs if the daemon forgets a dead process too soon. Under "
                         "--recover, a shell keeps its output open."},
    [DPM_SPAWN_GUARD] = {"spawn-guard", 0, 0, ALL_KIN,
                         "A spawn whose child never starts MPI holds the library's lock for good. "
                         "Ends the job, with the cause."},
    [DPM_QUOTE_ARGUMENTS] = {"quote-arguments", 0, 0, ALL_KIN,
                             "Hydra damages a spawn's arguments that have newlines or backslashes. "
                             "Sends them as one quoted line."},
    [DPM_LONG_PORTS] = {"long-ports", 0, 0, ALL_KIN,
                        "Over UCX, a port's name outgrows MPI_MAX_PORT_NAME. Asks for more room."},
    [DPM_ANSWER_LEAVERS] = {"answer-leavers", 0, 0, INTEL_MPI,
                            "A leaver spins in MPI_Finalize until the owner next calls MPI. Probes "
                            "for a message while it waits for leavers."},
    [DPM_LOST_CHILD] = {"lost-child", 0, 0, INTEL_MPI,
                        "MPI_Finalize waits for ever for a child that has died after MPI_Init. "
                        "Ends the job at that death, with the cause."},
    [DPM_ABORT_BY_SIGNAL] = {"abort-by-signal", 0, 0, INTEL_MPI,
                             "MPI_Abort waits for the lock that a stuck spawn holds. Ends the job "
                             "by killing the owner."},
};

static bool is_turned_off(const char *name)
{
    const char *list = getenv("DPM_WORKAROUNDS_OFF");
    for (size_t length = 0; list && *list; list += length + (list[length] != '\0')) {
        length = strcspn(list, ", ");
        if (length == strlen(name) && strncmp(list, name, length) == 0)
            return true;
    }
    return false;
}

static bool applies(dpm_workaround workaround)
{
    if (!DPM_IS_MPICH)
        return table[workaround].first_open_mpi <= DPM_OPEN_MPI_MAJOR &&
               table[workaround].last_open_mpi >= DPM_OPEN_MPI_MAJOR;
    kin_of_mpich kin = table[workaround].kin;
    if (dpm_has_loaded_intel_mpi())
        return kin != NO_KIN;
    return kin == ALL_KIN && (HAS_MPICHS_HEADER || dpm_has_loaded_mpich());
}

bool dpm_uses(dpm_workaround workaround)
{
    return applies(workaround) && !is_turned_off(table[workaround].name) && !is_turned_off("all");
}

const char *dpm_workaround_name(dpm_workaround workaround)
{
    return table[workaround].name;
}

const char *dpm_workaround_text(dpm_workaround workaround)
{
    return table[workaround].text;
}

void dpm_workaround_versions(dpm_workaround workaround, char versions[DPM_VERSIONS_BYTES])
{
    int first = table[workaround].first_open_mpi, last = table[workaround].last_open_mpi;
    char *end = versions;
    *end = '\0';
    if (first)
        end += sprintf(end, first == last ? "Open MPI %d" : "Open MPI %d-%d", first, last);
    if (table[workaround].kin != NO_KIN)
        sprintf(end, "%s%s", first ? ", " : "",
                table[workaround].kin == INTEL_MPI ? "Intel MPI" : "MPICH");
}
