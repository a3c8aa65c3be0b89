/* A job is its layers. Only job*.c, which make the calls of dpm.h and bindings.h, see this. */
#ifndef DPM_JOB_LAYERS_H
#define DPM_JOB_LAYERS_H

#include "bindings.h"
#include "world/world.h"

struct dpm_job {
    dpm_pool pool;
    dpm_world world;
    dpm_recovery *recovery;
    dpm_guard *guard;
    dpm_reporter *reporter;
    dpm_watchdog *watchdog;
    dpm_clock *clock;
    dpm_diverter *divert;
    int clock_generation; /* of its peers, plus one */
    int verdict;          /* of the last vote, which dpm_job_close returns */
    char verdict_reason[DPM_MESSAGE_BYTES];
};

/* NULL for no job, which dpm_require_state refuses, as does every call that begins with a vote. */
static inline dpm_world *world_of(dpm_job *job)
{
    return job ? &job->world : NULL;
}

#endif
