/* The sparse exchange in two stages, so that a caller can choose where each
 * payload lands: announce, point each arrival at its room, deliver. */
#ifndef DPM_EXCHANGE_H
#define DPM_EXCHANGE_H

#include "base/arena.h"
#include "base/private_comm.h"
#include "base/transfer.h"

typedef struct {
    int rank;
    const void *label; /* a short description that travels with the notice */
    size_t label_size;
    void *data;
    size_t size;
} dpm_parcel;

typedef enum { DPM_METHOD_AUTO, DPM_METHOD_DENSE, DPM_METHOD_NBX } dpm_method;

/* Where a notice lies in an arena. */
typedef struct {
    int rank;
    size_t offset, size;
} dpm_notice;

/* The state of the exchanges on one communicator. */
typedef struct {
    dpm_private_comm *private_comm;
    bool abandoned; /* an exchange was interrupted half-way */
    unsigned round;

    dpm_method chosen; /* what DPM_METHOD_AUTO means, once the trials are over */
    int trials;
    double best_seconds[2];

    dpm_arena sent, received;          /* the notices' bytes */
    dpm_arena outgoing, incoming;      /* dpm_notice, in rank order */
    dpm_arena parcels_out, parcels_in; /* dpm_parcel, likewise */
    dpm_requests requests;
    bool failed; /* in: this rank has a problem; out: some rank has */
} dpm_exchange_state;

int dpm_exchange_state_of(MPI_Comm comm, dpm_exchange_state **state);

/* Tell each destination what is coming, and learn what comes here. A rank with a
 * `problem` takes part all the same, and then all return it. The arrivals are
 * valid until the next exchange. Collective. */
int dpm_announce(dpm_exchange_state *state, dpm_method method, const dpm_parcel *sends, int count,
                 int problem, dpm_parcel **arrivals, int *arrival_count);

/* Fill each arrival's `data`; one that is NULL is dropped. Must follow every
 * successful dpm_announce. Waits only if dpm_delivery_waits says so. */
int dpm_deliver(dpm_exchange_state *state);
bool dpm_delivery_waits(const dpm_exchange_state *state);

/* The two ways to carry `outgoing` notices into `incoming` ones. */
int dpm_discover_dense(dpm_exchange_state *state);
int dpm_discover_nbx(dpm_exchange_state *state);

#endif
