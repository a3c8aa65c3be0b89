/* A communicator as an integer: Fortran's handle, which mpi4py's py2f and f2py use too. MPI's
 * standard ABI has other names for these conversions. */
#ifndef DPM_HANDLES_H
#define DPM_HANDLES_H

#include "dpm.h"

#if defined(MPI_ABI_VERSION) && MPI_ABI_VERSION > 0
#define dpm_comm_to_handle MPI_Comm_toint
#define dpm_comm_from_handle MPI_Comm_fromint
#else
#define dpm_comm_to_handle MPI_Comm_c2f
#define dpm_comm_from_handle MPI_Comm_f2c
#endif

#endif
