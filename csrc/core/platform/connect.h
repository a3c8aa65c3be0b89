/* Connecting processes of different spawns across hosts on Open MPI 5.
 *
 * MPI_Comm_spawn, accept and connect all call PMIx_Connect. Across hosts, PRRTE 3 registers the
 * job data that this call carries under an empty name. That name then matches every later job, so
 * their addresses are not found (opal_modex_recv, -46), and the daemon's heap is damaged. A plain
 * PMIx_Fence among the same processes does all that Open MPI needs, so dpm's own connections use
 * that. The program's calls are left alone. */
#ifndef DPM_CONNECT_H
#define DPM_CONNECT_H

#include <stdbool.h>

/* Set for a spawned process of a job with several hosts: to "far" if its spawn crosses hosts. */
#define DPM_SPAWNED_ACROSS "DPM_SPAWNED_ACROSS"

/* Whether this MPI can connect across hosts, by itself or with that help. */
bool dpm_can_connect_across_hosts(void);

/* Say whether this thread's next connections cross hosts. All who take part must agree. */
void dpm_connect_across_hosts(bool across);

#endif
