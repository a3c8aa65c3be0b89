/* The calls of the data layer that bindings use too. */
#ifndef DPM_DATA_CALLS_H
#define DPM_DATA_CALLS_H

#include "dpm.h"

#include <stdbool.h>

/* Deal out the ranks' rows, in order, to so many takers. Each gets the mean of the weights, to
 * within the largest. A weight is finite and not negative. If all are 0 or NULL, each row counts
 * as one. Sets the rows that each rank holds, and those that each taker gets. Collective. */
int dpm_deal(MPI_Comm comm, size_t count, const double *weights, int takers, dpm_range *held,
             dpm_range *dealt);

/* A rank's items, which have global ids. Each has one row. Ragged ones have `lengths` instead, and
 * their rows follow each other in the items' order, but may be cut among the ranks anywhere. */
typedef struct {
    const char *name;
    const int64_t *ids, *lengths;
    size_t count;
    bool is_ragged;
    const void *rows;
    size_t row_count, row_bytes;
} dpm_items;

/* The ids that a rank names. Those after the first `owned` are ghosts. */
typedef struct {
    const int64_t *ids;
    size_t count, owned;
} dpm_id_list;

/* DPM_ERR_USAGE unless each id has one owner. *digest gets a number that depends only on the set of
 * all owned ids. If it has that number already, nothing is checked. Collective. */
int dpm_check_ids(MPI_Comm comm, const char *name, dpm_id_list named, uint64_t *digest);

typedef struct {
    uint64_t digest; /* as dpm_check_ids gives it */
    uint64_t bytes_moved;
} dpm_fetched;

/* Get the rows of the named ids, in their order. DPM_ERR_USAGE unless the ranks own just the ids
 * that are held. For ragged items, `offsets` gets the first row of each and the end of the last,
 * before `allocate` is called. Time and memory are linear in a rank's share. Collective. */
int dpm_fetch_items(MPI_Comm comm, const dpm_items *held, dpm_id_list named, int64_t *offsets,
                    dpm_allocator allocate, void *context, dpm_fetched *fetched);

#endif
