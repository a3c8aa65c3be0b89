/* What the user and the site have chosen: Open MPI's settings, and a scheduler's allocation. */
#ifndef DPM_SITE_H
#define DPM_SITE_H

#include <stdbool.h>

enum { DPM_SETTING_BYTES = 1024 };

typedef struct {
    bool is_set;
    bool is_final; /* from the site's override file, which beats the environment */
    char value[DPM_SETTING_BYTES];
} dpm_site_setting;

/* The value that Open MPI would take for a parameter, from the environment or any of its files. */
dpm_site_setting dpm_find_mpi_setting(const char *parameter);

/* Its text alone, which is empty if it is not set. Returns `value`. */
char *dpm_mpi_setting_value(const char *parameter, char value[DPM_SETTING_BYTES]);

/* Whether the setting of a framework, such as "btl", leaves a component in, which may have an older
 * name. A spawned process has the user's choice only as a part of dpm's own setting, so that
 * counts. */
bool dpm_allows_component(const char *framework, const char *name, const char *older_name);

/* The first of the parameters, which end with NULL, that is set for Open MPI, PRRTE or PMIx. */
dpm_site_setting dpm_find_runtime_setting(const char *const *parameters);

/* Whether this process is in an allocation of Slurm, PBS, LSF or SGE with more than one host. */
bool dpm_allocation_spans_hosts(void);

/* The cores of this host that the job may use. */
int dpm_count_cores(void);

#endif
