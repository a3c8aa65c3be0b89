/* Shared memory between processes of different spawns under Open MPI's pml for UCX.
 *
 * Each process publishes two addresses, and that for other hosts leaves shared memory out. A
 * process of another spawn is given that one, even on the same host. */
#ifndef DPM_UCX_H
#define DPM_UCX_H

/* Before MPI_Init: have both be the whole address. */
void dpm_publish_whole_ucx_address(void);

#endif
