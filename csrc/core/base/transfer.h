/* Messages of any size, sent in pieces that MPI's int counts can describe. */
#ifndef DPM_TRANSFER_H
#define DPM_TRANSFER_H

#include "dpm.h"

#include <stdbool.h>

/* Tests build with a few bytes here, to cut small data into many pieces. */
#ifndef DPM_PIECE_BYTES
#define DPM_PIECE_BYTES ((size_t)1 << 30)
#endif

enum { DPM_EAGER_BYTES = 3968 }; /* Open MPI's shared memory sends 4 KiB at once, with a header */

/* A growing list of requests. Start it as {0}. */
typedef struct {
    MPI_Request *items;
    int count, capacity;
    int finished; /* items before this one are complete */
} dpm_requests;

/* Add a null request and return its place, or NULL. */
MPI_Request *dpm_requests_add(dpm_requests *requests);

/* A test for dpm_waiting. The list is empty again once it is done. */
int dpm_test_requests(void *requests, bool *done);

/* Spin until all are complete. */
int dpm_requests_finish(dpm_requests *requests);
void dpm_requests_free(dpm_requests *requests);

/* A count and a type for any number of contiguous bytes as one message. */
typedef struct {
    int count;
    MPI_Datatype type;
} dpm_span;
dpm_span dpm_span_of(size_t size);
void dpm_span_free(dpm_span *span);

/* Start the pieces of `size` bytes; none if that is 0. */
int dpm_post(dpm_requests *requests, dpm_direction direction, const void *data, size_t size,
             int peer, int tag, MPI_Comm comm);

/* Receive and drop the pieces of `size` contiguous bytes. */
void dpm_drop(size_t size, int peer, int tag, MPI_Comm comm);

/* Wait for one message of any size, and drop it. */
int dpm_drop_next(int peer, int tag, MPI_Comm comm);

/* MPI_Bcast of any size. */
int dpm_broadcast(void *data, size_t size, int root, MPI_Comm comm);

/* Drop the messages that wait on `comm`. Returns their number and describes the
 * first. Once `comm` is freed, they could arrive on its successor. */
int dpm_drop_strays(MPI_Comm comm, MPI_Status *first);

#endif
