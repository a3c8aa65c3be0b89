/* One process's snapshots: snapshots.c takes and restores them, and repair.c chooses one. */
#ifndef DPM_GUARD_H
#define DPM_GUARD_H

#include "store/private.h"

/* The image of one value, which later snapshots share for as long as it does not change. */
typedef struct {
    dpm_bytes image, name, spec;
    uint64_t digest;
    int users;
} dpm_kept_value;

typedef struct {
    int64_t number; /* later ones are greater; 0 for none */
    int size, rank, awaited_size;
    int64_t steps;
    dpm_save_pace saves;
    dpm_bytes *parts; /* by rank, the images that this process holds of all but the values */
    dpm_kept_value **values;
    size_t value_count;
    bool is_in_use; /* by MPI perhaps, which a death has interrupted; then the parts are never freed
                     */
} dpm_snapshot;

/* A recovery, with its steps counted over all loops. */
typedef struct {
    int in_a_row; /* of those that have got no further than the one before */
    int64_t restored_steps, reached_steps;
} dpm_setback;

struct dpm_guard {
    dpm_world *world;
    dpm_recovery *recovery;
    dpm_snapshot whole, newest; /* the second, until all are known to have it */
    int generation, taken;      /* the snapshots so far in that */
    dpm_setback setback;        /* the owner's counts, since it has seen them all */
    /* Deaths that come faster than snapshots would leave nothing gained. So in a hurry the interval
     * starts at nothing, and doubles until it is the usual one. */
    bool is_hurried;
    double due_at, taken_at, computed_seconds;
};

void dpm_free_snapshot(dpm_snapshot *snapshot);

/* For each of those hosts' members, the one that keeps its copy: on another host, if there is one.
 */
int dpm_choose_partners(const char *const *hosts, int count, int *partners);

/* Move parts of a snapshot. By part, the ranks of `comm` that send and receive it, where the two
 * differ, and its size. Collective over those. */
int dpm_pass_parts(MPI_Comm comm, dpm_snapshot *snapshot, const int64_t *senders,
                   const int64_t *receivers, const int64_t *bytes);

#endif
