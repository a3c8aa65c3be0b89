/* A distributed directory, which finds what belongs to a global id. Each id has a home rank that
 * all can compute. The holders send their entries home, and the others ask there. */
#ifndef DPM_LOOKUP_H
#define DPM_LOOKUP_H

#include "base/bytes.h"
#include "data/calls.h"
#include "protocols/exchange.h"

/* Records of one size, sorted by the rank that they go to or come from. */
typedef struct {
    char *data;
    size_t *starts; /* by rank, and then the end */
} dpm_records;

/* What the stages of one collective call share. A rank with a `problem` skips its local work, and
 * the next exchange gives that error to all. */
typedef struct {
    dpm_exchange_state *state;
    int rank, size, problem;
    dpm_heap heap;
    dpm_bytes spare;     /* dropped memory, whose pages need no clearing again */
    dpm_parcel *parcels; /* by rank */
    size_t *cursors;     /* likewise */
} dpm_stages;

/* The second returns `status`, or else the problem of any rank. Both are collective. */
int dpm_begin_stages(MPI_Comm comm, dpm_stages *stages);
int dpm_end_stages(dpm_stages *stages, int status);

/* Memory that lasts until the end, or until it is dropped. NULL if there is a problem. Local. */
void *dpm_stage_memory(dpm_stages *stages, size_t bytes);
void dpm_drop_stage_memory(dpm_stages *stages, void *block, size_t bytes);

/* Make room for as many records for each rank as `cursors` has counted, and point those at the
 * first of each. Returns false if there is a problem. Local. */
bool dpm_lay_out_records(dpm_stages *stages, size_t record_bytes, dpm_records *records);

/* The sparse exchange. It drops the data of `out`, but not its starts. Collective. */
int dpm_swap_records(dpm_stages *stages, size_t record_bytes, dpm_records *out, dpm_records *in);

typedef struct {
    const char *name;
    int64_t least, most; /* of the entries' ids on all ranks */
    uint64_t total;      /* of those */
    const int64_t *ids;
    const void *values;
    size_t count, value_bytes;
    const char *missing; /* ends the message about a wanted id that has no entry */
} dpm_entries;

/* Fill `values` with those of the wanted ids. An id that has two entries or none is the `problem`
 * of its home. *bytes_moved grows by the values that this rank sends to others. Collective. */
int dpm_look_up(dpm_stages *stages, const dpm_entries *entries, const int64_t *wanted, size_t count,
                void *values, uint64_t *bytes_moved);

#endif
