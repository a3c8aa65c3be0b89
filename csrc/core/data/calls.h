/* The calls of the data layer that bindings use too. */
#ifndef DPM_DATA_CALLS_H
#define DPM_DATA_CALLS_H

#include "dpm.h"

/* Deal out the ranks' rows, in order, to so many takers. Each gets the mean of the weights, to
 * within the largest. A weight is finite and not negative. If all are 0 or NULL, each row counts
 * as one. Sets the rows that each rank holds, and those that each taker gets. Collective. */
int dpm_deal(MPI_Comm comm, size_t count, const double *weights, int takers, dpm_range *held,
             dpm_range *dealt);

#endif
