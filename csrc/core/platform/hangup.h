/* Keeping a failed job's exit status at 1 on Open MPI 5.
 *
 * A process whose TCP peer has gone aborts with status 14, MPI_ERR_UNKNOWN. The launcher reports
 * the status of whichever launch or batch is over first, so that can replace the status of the
 * process that ended the job. */
#ifndef DPM_HANGUP_H
#define DPM_HANGUP_H

/* From now on such a process says why it stops, and aborts with status 1. */
void dpm_handle_hangups(void);

#endif
