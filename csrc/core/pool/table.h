/* The table of a job's processes and hosts, of which every process has an equal copy. A pool rank
 * is an index into its processes, and a site one into its hosts. Nothing here calls MPI. */
#ifndef DPM_TABLE_H
#define DPM_TABLE_H

#include "base/error.h"
#include "spawn/batch.h"

enum { DPM_OWNER = 0 }; /* its pool rank and its id */

typedef struct {
    char name[DPM_HOST_BYTES];
    int slots;         /* 0 once it is drained */
    int planned;       /* its slots after a refit */
    int is_named;      /* by a confined growth */
    int is_spent;      /* its launch processes have exited, after which a spawn there would hang */
    int first_process; /* by pool rank */
} dpm_host;

/* It owns its three lists. */
typedef struct {
    dpm_process *processes;
    dpm_host *hosts;
    int *members; /* pool ranks, by rank in the world */
    int process_count, host_count, size;
    int generation, next_id;
    int cores, process_limit;
    int ticket; /* of the last outside request for hosts that was applied */
    dpm_leavers leavers;
    bool keep_root, launchers_can_exit, launch_spans_hosts;
} dpm_table;

/* ---- table.c ---- */

/* Work out `members`, `size` and each host's first process from the processes' ranks. */
int dpm_index_table(dpm_table *table);
void dpm_free_table(dpm_table *table);

int dpm_pool_rank_of(const dpm_table *table, int id); /* -1 if the process is gone */
int dpm_rank_of(const dpm_table *table, int id);      /* -1 also if it is parked */
int dpm_require_rank(const dpm_table *table, int rank);

static inline const dpm_process *dpm_member_of(const dpm_table *table, int rank)
{
    return &table->processes[table->members[rank]];
}

/* The id of the member that sends the world's requests: the owner, or rank 0 if that is parked. */
int dpm_world_asker(const dpm_table *table);

/* On the hosts that are not drained. */
int dpm_count_parked(const dpm_table *table);

/* Set how many processes the job may have, given a host's cores and DPM_MAX_SIZE or 0. A `count`
 * above that is DPM_ERR_ARGUMENT. */
void dpm_set_process_limit(dpm_table *table, int cores, int64_t allowed);
int dpm_check_process_count(const dpm_table *table, int64_t count);

/* ---- hosts.c ---- */

/* Add the hosts of DPM_HOSTS' `list`; and those of the processes that have no site yet. */
int dpm_add_listed_hosts(dpm_table *table, const char *list, const char *own_host);
int dpm_add_launch_hosts(dpm_table *table);

/* The site of the calling process, or -1. */
int dpm_find_own_site(const dpm_table *table, const char *own_host);

/* Count a list's slots by site. DPM_ERR_SPAWN for a host that the job does not have. */
int dpm_read_slots(const dpm_table *table, const char *list, int *slots);

#endif
