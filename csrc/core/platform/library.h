/* Which MPI this is, and where it is installed. */
#ifndef DPM_LIBRARY_H
#define DPM_LIBRARY_H

#include "dpm.h"

#include <limits.h>
#include <stdbool.h>

/* dpm takes any MPI but Open MPI for MPICH or one of its kin. */
#ifdef OPEN_MPI
enum { DPM_OPEN_MPI_MAJOR = OMPI_MAJOR_VERSION, DPM_IS_MPICH = 0 };
#else
enum { DPM_OPEN_MPI_MAJOR = 0, DPM_IS_MPICH = 1 };
#endif

/* Whether the loaded library is MPICH or Intel MPI. A build for either, or for the standard ABI,
 * can run with both. */
bool dpm_has_loaded_mpich(void);
bool dpm_has_loaded_intel_mpi(void);

/* The file of the loaded MPI library, or "". */
const char *dpm_mpi_path(void);

/* Whether that program is installed beside the library, and if so in which folder. */
bool dpm_find_mpi_program(const char *name, char folder[PATH_MAX]);

/* Whether Open MPI has started with that pml, and whether that btl is in use. */
bool dpm_uses_pml(const char *name);
bool dpm_has_btl(const char *name);

/* The address of a name that the library exports but declares in no installed header, or NULL. */
void *dpm_mpi_symbol(const char *name);

#endif
