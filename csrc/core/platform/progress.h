/* Keeping Open MPI's progress as quick after a spawn as before. Left alone, each turn of it would
 * make two system calls: one to poll the sockets, and one to yield the core. */
#ifndef DPM_PROGRESS_H
#define DPM_PROGRESS_H

/* Bypass TCP within this host, serve the rings at every turn, and poll quiet sockets seldom. A
 * spawned process calls this both before and after MPI_Init. */
void dpm_share_memory_with_spawns(void);

/* Have waiting processes give up their core, but seldom while nobody else wants it. */
void dpm_yield_when_crowded(void);

#endif
