/* Starting MPI with dpm's settings, and getting it ready for spawns and for deaths. */
#ifndef DPM_RUNTIME_H
#define DPM_RUNTIME_H

#include "base/checks.h"
#include "platform/exits.h"
#include "platform/library.h"

/* Take over the settings that dpm's launcher or the owner has passed to this process. */
void dpm_configure(void);

/* Open a port for MPI_Comm_accept. Its name may be longer than MPI_MAX_PORT_NAME. */
enum { DPM_PORT_BYTES = MPI_MAX_PORT_NAME > 4096 ? MPI_MAX_PORT_NAME : 4096 };
int dpm_open_port(char port[DPM_PORT_BYTES]);

/* Whether this MPI can outlive a process's death, and whether it was launched to. */
bool dpm_has_fault_tolerance(void);
bool dpm_tolerates_faults(void);

/* Get ready for communicators that span spawns. */
void dpm_prepare_for_spawns(void);

/* DPM_SPAWN_TIMEOUT and DPM_GRACE, or their defaults unless those hold a positive number. */
double dpm_spawn_seconds(void);
double dpm_grace_seconds(void);

#endif
