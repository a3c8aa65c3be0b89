/* The one place that decides which MPI settings dpm adds to those of the user and the site.
 * DPM_MPI_DEFAULTS=off turns all of them off. */
#ifndef DPM_DEFAULTS_H
#define DPM_DEFAULTS_H

#include <stdbool.h>

/* Show the settings for MPI_Init or a spawn of the program's own, choosing them if MPI has not
 * started yet. dpm_hide_settings ends that. */
void dpm_show_defaults(void);

/* Call `set` for each variable that the launcher of a new job should get. */
typedef void dpm_setter(const char *name, const char *value, void *target);
void dpm_choose_for_launcher(bool on_one_host, dpm_setter *set, void *target);

/* Likewise for each of the launcher's options that say where processes run. */
void dpm_choose_placement(bool lists_hosts, dpm_setter *set, void *target);

/* Whether dpm may choose the command that starts Open MPI's daemons. */
bool dpm_may_wrap_daemons(void);

/* Whether dpm may have waiting processes give up their core. */
bool dpm_may_yield(void);

/* Whether dpm may join spawned processes by shared memory: not if the btl setting rules that out.
 */
bool dpm_may_share_memory(void);

/* DPM_ERR_SPAWN if MPI started with settings under which a spawn may crash or hang. */
int dpm_require_spawn_settings(void);

#endif
