/* What MPICH and its launcher, Hydra, need. */
#ifndef DPM_MPICH_H
#define DPM_MPICH_H

#include "platform/library.h"

#include <stdbool.h>

/* Whether MPICH's or Intel's launcher has started this process. */
bool dpm_is_under_hydra(void);

/* Whether this is a launch of several programs, all on the host of its Hydra. */
bool dpm_is_among_programs_on_one_host(void);

/* Refuse a spawn that would hang. */
int dpm_require_hydra_to_spawn(bool is_far);

/* Replace arguments for /bin/sh, from dpm_copy_command, with ones to the same effect that Hydra
 * delivers intact. */
int dpm_protect_shell_arguments(char ***arguments);

#endif
