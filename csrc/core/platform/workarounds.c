#include "platform/workarounds.h"

#include "platform/library.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(OPEN_MPI) || defined(MPICH_VERSION)
enum { IS_KNOWN = 1 };
#else
enum { IS_KNOWN = 0 };
#endif

static const struct {
    const char *name;
    int first_open_mpi, last_open_mpi; /* major versions, or 0 for none */
    bool is_for_mpich;
    const char *text; /* the fault, and then what dpm does */
} table[DPM_WORKAROUND_COUNT] = {
    [DPM_EARLY_EXIT] = {"early-exit", 4, 6, false,
                        "MPI_Finalize waits for the whole launch or batch. Sets "
                        "ompi_async_mpi_finalize, so that a leaver can exit."},
    [DPM_PARK_UNDER_UCX] =
        {"park-under-ucx", 4, 6, false,
         "UCX spins in MPI_Finalize until the whole launch or batch comes. Makes leavers park."},
    [DPM_UNFREED_COMMS] = {"unfreed-comms", 4, 6, false,
                           "MPI_Finalize hangs on unfreed communicators that span spawns. Clears "
                           "ompi_comm_num_dyncomm as it begins."},
    [DPM_AWAIT_LEAVERS] = {"await-leavers", 4, 6, true,
                           "A spawn, or the owner's end, can hang or cut short a process that is "
                           "finalising. Waits for leavers to go."},
    [DPM_LEAVER_STATUS] = {"leaver-status", 4, 6, true,
                           "A launcher ends the job at any non-zero exit status. Prints a leaver's "
                           "status, and replaces it with 0."},
    [DPM_YIELD] = {"yield", 4, 6, false,
                   "Spawns can outnumber the cores, and MPI goes on spinning. Turns on yielding at "
                   "the first spawn."},
    [DPM_CONNECT_BY_FENCE] = {"connect-by-fence", 5, 6, false,
                              "The second spawn across hosts fails in PMIx_Connect. Redirects that "
                              "import to PMIx_Fence for dpm's own connections."},
    [DPM_HANGUP_STATUS] = {"hangup-status", 5, 5, false,
                           "A process whose TCP peer has gone aborts with status 14. Replaces that "
                           "handler with one that aborts with 1."},
    [DPM_SITE_FOLDER] = {"site-folder", 4, 6, false,
                         "No call gives the folder of the site's settings before MPI_Init. Opens "
                         "the library's installdirs framework."},
    [DPM_INTERPOSER] = {"interposer", 4, 6, true,
                        "MPI takes settings only from the environment. Hears of MPI_Init and of "
                        "spawns, to set them only then."},
    [DPM_OWN_LAUNCHER] = {"own-launcher", 5, 6, true,
                          "A process without a launcher runs the first one on PATH. Puts the "
                          "library's own first for that moment."},
    [DPM_SHIELD_DAEMONS] = {"shield-daemons", 4, 6, false,
                            "A daemon kills its ranks at Slurm's SIGTERM. Starts the daemons with "
                            "that signal blocked."},
    [DPM_HOLD_OUTPUT] = {"hold-output", 5, 6, false,
                         "A spawn hangs if the daemon forgets a dead process too soon. Under "
                         "--recover, a shell keeps its output open."},
    [DPM_SPAWN_GUARD] = {"spawn-guard", 0, 0, true,
                         "A spawn whose child never starts MPI holds the library's lock for good. "
                         "Ends the job, with the cause."},
    [DPM_QUOTE_ARGUMENTS] = {"quote-arguments", 0, 0, true,
                             "Hydra damages a spawn's arguments that have newlines or backslashes. "
                             "Sends them as one quoted line."},
    [DPM_LONG_PORTS] = {"long-ports", 0, 0, true,
                        "Over UCX, a port's name outgrows MPI_MAX_PORT_NAME. Asks for more room."},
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

bool dpm_uses(dpm_workaround workaround)
{
    bool applies = DPM_IS_MPICH ? table[workaround].is_for_mpich
                                : table[workaround].first_open_mpi <= DPM_OPEN_MPI_MAJOR &&
                                      table[workaround].last_open_mpi >= DPM_OPEN_MPI_MAJOR;
    return IS_KNOWN && applies && !is_turned_off(table[workaround].name) && !is_turned_off("all");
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
    if (table[workaround].is_for_mpich)
        stpcpy(end, first ? ", MPICH" : "MPICH");
}
