/* What the extension and the benchmarks need of a rollup beyond dpm.h. */
#ifndef DPM_ROLLUP_H
#define DPM_ROLLUP_H

#include "dpm.h"

/* dpm_rollup_begin, with a `flavour` of 0 or more that travels with the payload. */
int dpm_rollup_begin_flavoured(MPI_Comm comm, const void *data, size_t size, int flavour, int root,
                               int fanout, dpm_combine combine, void *context,
                               double timeout_seconds, dpm_rollup **rollup);
int dpm_rollup_flavour(const dpm_rollup *rollup, int index);

/* The number of messages that this rank has received for it. */
int dpm_rollup_messages(const dpm_rollup *rollup);

#endif
