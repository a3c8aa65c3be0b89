/* Keeping the output of the processes that a singleton spawns. Open MPI 5 asks its runtime to
 * forward their output only at the first spawn, after which it no longer counts as a singleton. */
#ifndef DPM_FORWARDING_H
#define DPM_FORWARDING_H

/* From now on every spawn asks for that. */
void dpm_forward_output_of_spawns(void);

#endif
