/* What MPICH and its launcher, Hydra, need. */
#ifndef DPM_MPICH_H
#define DPM_MPICH_H

#include "platform/library.h"

#include <stdbool.h>

/* Refuse a spawn that would hang. */
int dpm_require_hydra_to_spawn(bool is_far);

/* Replace arguments for /bin/sh, from dpm_copy_command, with ones to the same effect that Hydra
 * delivers intact. */
int dpm_protect_shell_arguments(char ***arguments);

#endif
