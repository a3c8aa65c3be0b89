/* The call to MPI that starts a batch's processes. */
#ifndef DPM_SPAWN_CALL_H
#define DPM_SPAWN_CALL_H

#include "spawn/batch.h"
#include "spawn/wrapper_shell.h"

#include <limits.h>

typedef struct {
    char name[PATH_MAX]; /* of the program, for messages */
    dpm_wrapper_log log;
    bool is_far;
    int count;
    char **arguments;
    char host[DPM_HOST_BYTES + 16]; /* as MPI is told it, or empty */
} dpm_spawn_call;

/* Check all that can be checked before MPI is asked. Free `call` whatever this returns. */
int dpm_spawn_call_prepare(dpm_spawn_call *call, const dpm_spawn_plan *plan);

/* Blocks until the processes have initialised MPI. Any thread may call it. */
int dpm_spawn_call_run(dpm_spawn_call *call, MPI_Comm *children);

void dpm_spawn_call_free(dpm_spawn_call *call);

#endif
