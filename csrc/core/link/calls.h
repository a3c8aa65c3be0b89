/* What a job does through a link: it reports, takes requests from outside, and is handed over. */
#ifndef DPM_LINK_CALLS_H
#define DPM_LINK_CALLS_H

#include "link/link.h"
#include "store/calls.h"

/* ---- Reports and requests. All is local, and does nothing but in the world's asker. ---- */

/* One process's. NULL without memory. The caller frees it. */
typedef struct dpm_reporter dpm_reporter;
dpm_reporter *dpm_new_reporter(dpm_world *world);

/* Have each safe point at which the members meet take requests, and say when a position is due.
 * The link must outlive the job. With NULL, all goes through the owner, which must have one. */
void dpm_start_reports(dpm_reporter *reporter, dpm_link *link, double interval_seconds);
/* Take only the requests that are meant for this occasion. At first it is 0. */
void dpm_set_occasion(dpm_reporter *reporter, int occasion);

/* The program has been entered. If the world is the same, it has forgotten its requests. */
int dpm_report_entry(dpm_reporter *reporter);
/* Report the processes, or where the loops are. `facts` is a JSON object, with the keys that the
 * core does not know. */
int dpm_report_view(dpm_reporter *reporter, const char *facts);
int dpm_report_position(dpm_reporter *reporter, const char *facts);
/* The change that a safe point gave with those actions is not made, for that reason. */
int dpm_report_decline(dpm_reporter *reporter, int actions, const char *reason);

/* Before the votes turn, so that a request is in the next one. */
int dpm_take_early_request(dpm_reporter *reporter);

/* For the safe point. Adds DPM_VIEW_IS_DUE and DPM_POSITION_IS_DUE to the actions. */
int dpm_tend_requests(dpm_reporter *reporter, int *actions);
/* In a parked owner, pass on what has come from either side. */
int dpm_relay(dpm_reporter *reporter);

/* ---- A handover. All is collective, and only rank 0 needs the link. ---- */

typedef struct {
    dpm_link *link;  /* NULL if it could not be opened, and then this thread's message says why */
    const char *key; /* the secret that both launches have */
    double patience_seconds; /* for the supervisor, for as long as nothing has been offered */
    dpm_bytes rest;          /* on rank 0, all that the successor needs beside the store */
} dpm_gift;

/* After a safe point has given DPM_HAND_OVER, offer the store and wait for the verdict. If the
 * successor does not have the job, DPM_ERR_IO says why, and the job may go on. */
int dpm_give_job(dpm_world *world, const dpm_store *store, const dpm_gift *gift);
/* Have the supervisor call the handover off, in place of that. */
int dpm_keep_job(dpm_world *world, dpm_link *link, const char *reason);

/* In a successor, have the old launch stop. `offer` is for dpm_fetch_store, and `rest` is the
 * gift's. Both point into *parcel, which is from malloc. */
int dpm_await_job(dpm_world *world, dpm_link *link, dpm_bytes *parcel, dpm_bytes *offer,
                  dpm_bytes *rest);

#endif
