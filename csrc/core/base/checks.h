/* Checking that MPI, and a communicator that a caller has passed, can be used. All are local. */
#ifndef DPM_CHECKS_H
#define DPM_CHECKS_H

#include "dpm.h"

#include <stdbool.h>

/* DPM_ERR_USAGE unless MPI is initialised and not finalised. */
int dpm_require_mpi(void);

/* The same, and DPM_ERR_ARGUMENT unless `comm` is an intracommunicator. */
int dpm_require_intracomm(MPI_Comm comm);

/* Remember that this rank of MPI_COMM_WORLD has exited. dpm_require_intracomm
 * then refuses every communicator that holds it. */
int dpm_note_launch_exit(int world_rank);

/* Whether any thread may call MPI at any time. */
bool dpm_has_threads(void);

#endif
