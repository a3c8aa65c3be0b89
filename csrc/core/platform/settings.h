/* The environment variables that dpm sets for this job's MPI.
 *
 * They are in the environment only while MPI reads them, in MPI_Init and in a spawn. A program that
 * this process starts, such as sbatch or another mpiexec, never sees them. */
#ifndef DPM_SETTINGS_H
#define DPM_SETTINGS_H

#include <stdbool.h>

/* Lists the variables that dpm's launcher or the owner has set for a new process. Its prefix makes
 * Open MPI carry it wherever it carries settings. */
#define DPM_SETTINGS_LIST "OMPI_MCA_dpm_settings"

/* Take the variables of that list, and the list, out of the environment. */
void dpm_adopt_settings(void);

void dpm_add_setting(const char *name, const char *value);

/* Like getenv, but with dpm's settings. */
const char *dpm_getenv(const char *name);

/* The settings as NAME=VALUE, with their list, and then NULL. */
const char *const *dpm_setting_assignments(void);

/* Have MPI find this folder first on PATH when it starts its runtime. */
void dpm_set_runtime_folder(const char *folder);

/* Put the settings into the environment, and take them out again. The pairs may nest. */
void dpm_show_settings(void);
void dpm_hide_settings(void);

/* Say that this thread begins or ends a spawn, in which a process that was started without a
 * launcher forks one. Other threads may be using the environment, so only that child gets the
 * settings. */
void dpm_mark_spawn(bool begins);

#endif
