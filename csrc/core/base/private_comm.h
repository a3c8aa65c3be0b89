/* A private duplicate of a caller's communicator, with the state that dpm keeps
 * for it. It is cached as an attribute, and freed with the communicator. */
#ifndef DPM_PRIVATE_COMM_H
#define DPM_PRIVATE_COMM_H

#include "dpm.h"

#include <stdbool.h>

/* Each protocol has one slot for its state, and its own tags. */
typedef enum { DPM_SLOT_EXCHANGE, DPM_SLOT_ROLLUP, DPM_SLOT_COUNT } dpm_slot;
enum { DPM_TAG_NOTICE = 0 /* and 1 */, DPM_TAG_PAYLOAD = 2, DPM_TAG_ROLLUP, DPM_TAG_CLOCK };

typedef struct {
    MPI_Comm comm;
    int rank, size;
    struct dpm_opening *opening; /* until it is NULL, `comm` cannot be used */
    bool must_last; /* a late message would reach the successor, so `comm` is never freed */
    struct {
        void *state;
        void (*destroy)(void *state);
    } slots[DPM_SLOT_COUNT];
} dpm_private_comm;

/* Collective the first time for each communicator, local afterwards. */
int dpm_private_comm_of(MPI_Comm comm, dpm_private_comm **private_comm);
/* Whether this thread has just had it, so that asking again cannot wait. Local. */
bool dpm_is_last_private_comm(MPI_Comm comm);

/* The same without waiting for the other ranks, for a caller with a deadline. Until
 * dpm_private_comm_test says that the private communicator is open, `root` can ask who has come. */
int dpm_private_comm_begin(MPI_Comm comm, int root, dpm_private_comm **private_comm);
int dpm_private_comm_test(void *private_comm, bool *is_open);
bool dpm_private_comm_has_come(const dpm_private_comm *private_comm, int rank);

/* Make dpm_private_comm_of check every communicator afresh. */
void dpm_recheck_private_comms(void);

/* A protocol's state, zeroed at first, or NULL if there is no memory. */
void *dpm_private_comm_state(dpm_private_comm *private_comm, dpm_slot slot, size_t size,
                             void (*destroy)(void *));

/* A duplicate that returns errors and copies none of the caller's attributes.
 * Collective. */
int dpm_private_copy(MPI_Comm comm, MPI_Comm *copy);

/* MPI_Comm_free, unless it is null. */
void dpm_free_comm(MPI_Comm *comm);

#endif
