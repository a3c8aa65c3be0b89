/* A private duplicate of a caller's communicator, with the state that dpm keeps
 * for it. It is cached as an attribute, and freed with the communicator. */
#ifndef DPM_CHANNEL_H
#define DPM_CHANNEL_H

#include "dpm.h"

#include <stdbool.h>

/* Each protocol has one slot for its state, and its own tags. */
typedef enum { DPM_SLOT_EXCHANGE, DPM_SLOT_COUNT } dpm_slot;
enum { DPM_TAG_NOTICE = 0 /* and 1 */, DPM_TAG_PAYLOAD = 2 };

typedef struct {
    MPI_Comm comm;
    int rank, size;
    struct {
        void *state;
        void (*destroy)(void *state);
    } slots[DPM_SLOT_COUNT];
} dpm_channel;

/* Collective the first time for each communicator, local afterwards. */
int dpm_channel_of(MPI_Comm comm, dpm_channel **channel);

/* A duplicate that returns errors and copies none of the caller's attributes.
 * Collective. */
int dpm_private_copy(MPI_Comm comm, MPI_Comm *copy);

/* MPI_Comm_free, unless it is null. */
void dpm_free_comm(MPI_Comm *comm);

#endif
