/* What a resize does to the hosts. Bindings need this apart from the plan that holds it. */
#ifndef DPM_REFIT_KIND_H
#define DPM_REFIT_KIND_H

typedef enum {
    DPM_KEEP_HOSTS,
    DPM_DRAIN_HOSTS, /* members leave the hosts that have no planned slots */
    DPM_FIT_HOSTS    /* and also those that have too few */
} dpm_refit;

#endif
