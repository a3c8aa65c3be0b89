/* The call to MPI that starts a batch's processes. */
#ifndef DPM_LAUNCH_H
#define DPM_LAUNCH_H

#include "shim.h"
#include "spawn.h"

#include <limits.h>

typedef struct {
    char name[PATH_MAX]; /* of the program, for messages */
    dpm_shim_log log;
    bool is_far;
    int count;
    char **arguments;
    char host[DPM_HOST_BYTES + 16]; /* as MPI is told it, or empty */
} dpm_launch;

/* Check all that can be checked before MPI is asked. Free `launch` whatever this returns. */
int dpm_launch_prepare(dpm_launch *launch, const dpm_spawn_plan *plan);

/* Blocks until the processes have initialised MPI. Any thread may call it. */
int dpm_launch_run(dpm_launch *launch, MPI_Comm *children);

void dpm_launch_free(dpm_launch *launch);

#endif
