/* The recovery layer: going on after a process has died. */
#ifndef DPM_RECOVERY_H
#define DPM_RECOVERY_H

#include "world/calls.h"

typedef struct dpm_recovery dpm_recovery;

/* NULL without memory. The world must outlive it. Release it with free(). Local. */
dpm_recovery *dpm_new_recovery(dpm_world *world);

/* Look out for deaths from now on, and return whether this MPI lets the job survive them. Local. */
bool dpm_protect(dpm_recovery *recovery);

/* After a death, end every process's waits on the job's communicators. Local. */
void dpm_revoke_all(dpm_recovery *recovery);

/* A new communicator of the living processes of `comm`, which the caller frees. Collective over
 * them. */
int dpm_survivors(MPI_Comm comm, MPI_Comm *survivors);

/* Make the survivors the pool, all parked; then give each a rank, or -1. Both are collective over
 * them. After an error the job is beyond repair. */
int dpm_regroup(dpm_recovery *recovery);
int dpm_reopen(dpm_recovery *recovery, const int *ranks);

#endif
