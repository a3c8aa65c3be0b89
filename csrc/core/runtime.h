/* What dpm must know and set about the MPI library in this process. Everything
 * specific to Open MPI's insides is here. */
#ifndef DPM_RUNTIME_H
#define DPM_RUNTIME_H

#include "dpm.h"

#include <limits.h>
#include <stdbool.h>

/* Take over the settings that dpm's launcher or the owner has passed to this process. */
void dpm_configure(void);

/* The file of the loaded MPI library, or "". */
const char *dpm_mpi_path(void);

/* Whether that program is installed beside the library, and if so in which folder. */
bool dpm_find_mpi_program(const char *name, char folder[PATH_MAX]);

/* DPM_ERR_USAGE unless MPI is initialised and not finalised. */
int dpm_require_mpi(void);

/* The same, and DPM_ERR_ARGUMENT unless `comm` is an intracommunicator. */
int dpm_require_intracomm(MPI_Comm comm);

/* Open a port for MPI_Comm_accept. Its name may be longer than MPI_MAX_PORT_NAME. */
enum { DPM_PORT_BYTES = MPI_MAX_PORT_NAME > 4096 ? MPI_MAX_PORT_NAME : 4096 };
int dpm_open_port(char port[DPM_PORT_BYTES]);

bool dpm_has_threads(void);

/* Whether this MPI can outlive a process's death, and whether it was launched to. */
bool dpm_has_fault_tolerance(void);
bool dpm_tolerates_faults(void);

/* Whether MPI has started with shared memory alone, which cannot reach a spawned process. */
bool dpm_lacks_network(void);

/* Get ready for communicators that span spawns. */
void dpm_prepare_for_spawns(void);

/* Whether a process can finalise before the rest of its launch, and make it so.
 * Every process of that launch must then make the same call. */
bool dpm_can_exit_early(void);
void dpm_allow_early_exit(void);

/* Note that this process has left a job that goes on. A launcher would end that job if this process
 * exited with another status than 0, so from now on such a status is printed and replaced. */
void dpm_note_own_departure(void);
bool dpm_has_left(void);

/* Whether spawns on other hosts still work after a host's launch processes have exited. */
static inline bool dpm_survives_exits_across_hosts(void)
{
#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION < 5
    return false;
#else
    return true;
#endif
}

/* Remember a spawned process on this host that is on its way out, and wait, for
 * a bounded time, until all such are gone. */
void dpm_note_departure(int pid);
void dpm_await_departures(void);

/* Remember that this rank of MPI_COMM_WORLD has exited. dpm_require_intracomm
 * then refuses every communicator that holds it. */
int dpm_note_launch_exit(int world_rank);

/* Seconds from the environment variable `name`, if it holds a positive number. */
double dpm_setting_seconds(const char *name, double otherwise);

#endif
