/* The one table of what dpm does about faults of particular MPIs. A workaround is used only with
 * the versions that its row names, and not if DPM_WORKAROUNDS_OFF lists its name or is "all". */
#ifndef DPM_WORKAROUNDS_H
#define DPM_WORKAROUNDS_H

#include <stdbool.h>

typedef enum {
    DPM_EARLY_EXIT,
    DPM_PARK_UNDER_UCX,
    DPM_UNFREED_COMMS,
    DPM_AWAIT_LEAVERS,
    DPM_LEAVER_STATUS,
    DPM_YIELD,
    DPM_SHARED_MEMORY,
    DPM_UCX_ADDRESS,
    DPM_CONNECT_BY_FENCE,
    DPM_HANGUP_STATUS,
    DPM_SITE_FOLDER,
    DPM_INTERPOSER,
    DPM_OWN_LAUNCHER,
    DPM_FORWARD_OUTPUT,
    DPM_SHIELD_DAEMONS,
    DPM_HOLD_OUTPUT,
    DPM_SPAWN_GUARD,
    DPM_QUOTE_ARGUMENTS,
    DPM_LONG_PORTS,
    DPM_ANSWER_LEAVERS,
    DPM_LOST_CHILD,
    DPM_ABORT_BY_SIGNAL,
    DPM_WORKAROUND_COUNT
} dpm_workaround;

bool dpm_uses(dpm_workaround workaround);

/* For `dpm doctor`. The versions are as in "Open MPI 5-6, MPICH". */
enum { DPM_VERSIONS_BYTES = 32 };
const char *dpm_workaround_name(dpm_workaround workaround);
const char *dpm_workaround_text(dpm_workaround workaround);
void dpm_workaround_versions(dpm_workaround workaround, char versions[DPM_VERSIONS_BYTES]);

#endif
