/* A clock's model of the job's time, and finding it. */
#ifndef DPM_CLOCK_H
#define DPM_CLOCK_H

#include "dpm.h"

#include <stdbool.h>

enum { DPM_OWN_HOST_BYTES = 72 }; /* Linux gives a host 64 for its name */

/* At local time t the job's time is t + offset + drift * (t - reference), give or
 * take bound + growth * |t - reference|. */
typedef struct {
    double reference, offset, drift, bound, growth;
    uint64_t boot, identity; /* equal boots tick alike; equal identities also read alike */
    bool is_set;
} dpm_clock_model;

typedef struct {
    dpm_time_source read; /* NULL for CLOCK_MONOTONIC */
    void *context;
} dpm_source;

typedef struct {
    dpm_clock_model model;
    int pid;
    char host[DPM_OWN_HOST_BYTES];
} dpm_clock_peer;

struct dpm_clock {
    int users;
    dpm_source source;
    dpm_clock_model model;
    double latest;       /* reading, so that a sync cannot turn time back */
    double lead_seconds; /* how far ahead dpm_clock_start_together aims */
    bool was_late;
    int rounds; /* of the last sync */
    dpm_clock_peer *peers;
    int peer_count;
};

double dpm_read_source(dpm_source source);
double dpm_model_time(const dpm_clock_model *model, double local);
double dpm_model_bound(const dpm_clock_model *model, double local);

/* This process's identity; with `is_reference`, its own time is the job's. */
dpm_clock_model dpm_blank_model(dpm_source source, bool is_reference);

/* Give a model to each rank whose own is not set; rank 0's must be. `models` gets
 * every rank's. Collective over a private communicator. */
int dpm_align_clocks(MPI_Comm comm, int tag, dpm_source source, double drift_seconds,
                     dpm_clock_model own, dpm_clock_model *models, int *rounds);

dpm_clock *dpm_new_clock(dpm_source source, dpm_clock_model model);

/* Make room for that many peers, or return NULL. */
dpm_clock_peer *dpm_resize_peers(dpm_clock *clock, int count);

#endif
