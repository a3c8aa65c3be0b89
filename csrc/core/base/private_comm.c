#include "base/private_comm.h"

#include "base/checks.h"
#include "base/error.h"
#include "base/wait.h"

#include <pthread.h>
#include <stdlib.h>

static pthread_once_t key_made = PTHREAD_ONCE_INIT;
static int attribute_key = MPI_KEYVAL_INVALID;

/* Checking a communicator and finding its attribute costs a tenth of a small
 * exchange, so each thread remembers its last, until anything changes. */
static _Atomic uint64_t epoch = 1;
static _Thread_local struct {
    uint64_t epoch;
    MPI_Comm comm;
    dpm_private_comm *private_comm;
} last;

void dpm_recheck_private_comms(void)
{
    epoch++;
}

void dpm_free_comm(MPI_Comm *comm)
{
    if (*comm != MPI_COMM_NULL)
        MPI_Comm_free(comm);
}

int dpm_private_copy(MPI_Comm comm, MPI_Comm *copy)
{
    MPI_Group group;
    DPM_TRY(DPM_MPI(MPI_Comm_group(comm, &group)));
    int status = DPM_MPI(MPI_Comm_create(comm, group, copy));
    MPI_Group_free(&group);
    if (status == DPM_OK)
        MPI_Comm_set_errhandler(*copy, MPI_ERRORS_RETURN);
    return status;
}

static int delete_attribute(MPI_Comm comm, int key, void *value, void *extra)
{
    (void)comm, (void)key, (void)extra;
    dpm_private_comm *private_comm = value;
    int finalised = 0;
    dpm_recheck_private_comms();
    for (int slot = 0; slot < DPM_SLOT_COUNT; slot++)
        if (private_comm->slots[slot].state)
            private_comm->slots[slot].destroy(private_comm->slots[slot].state);
    /* Open MPI deletes the attributes of MPI_COMM_WORLD after it has finalised. */
    MPI_Finalized(&finalised);
    if (!finalised && !private_comm->must_last && !private_comm->opening)
        dpm_free_comm(&private_comm->comm);
    free(private_comm);
    return MPI_SUCCESS;
}

void *dpm_private_comm_state(dpm_private_comm *private_comm, dpm_slot slot, size_t size,
                             void (*destroy)(void *))
{
    if (!private_comm->slots[slot].state) {
        private_comm->slots[slot].state = calloc(1, size);
        private_comm->slots[slot].destroy = destroy;
    }
    return private_comm->slots[slot].state;
}

static void make_key(void)
{
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, delete_attribute, &attribute_key, NULL);
}

/* With no private communicator yet, only a collective can tell the root who has come
 * without touching the caller's messages. MPI_Igatherv sends straight to the root, whose
 * buffer therefore fills rank by rank. MPICH's MPI_Igather goes up a tree. */
struct dpm_opening {
    MPI_Request requests[2];
    MPI_Comm copy;
    char here, *roll;
    int layout[]; /* the counts and the displacements, and after them the roll */
};

static int start_opening(MPI_Comm comm, int root, dpm_private_comm *private_comm)
{
    size_t size = (size_t)private_comm->size;
    struct dpm_opening *opening = calloc(1, sizeof *opening + size * (2 * sizeof(int) + 1));
    if (!opening)
        return dpm_no_memory();
    private_comm->opening = opening;
    opening->here = 1;
    int *counts = opening->layout, *places = counts + size;
    opening->roll = (char *)(places + size);
    for (int rank = 0; rank < private_comm->size; rank++)
        counts[rank] = 1, places[rank] = rank;
    DPM_TRY(DPM_MPI(MPI_Igatherv(&opening->here, 1, MPI_CHAR, opening->roll, counts, places,
                                 MPI_CHAR, root, comm, &opening->requests[0])));
    return DPM_MPI(MPI_Comm_idup(comm, &opening->copy, &opening->requests[1]));
}

int dpm_private_comm_test(void *private_comm, bool *is_open)
{
    dpm_private_comm *own = private_comm;
    int done = !own->opening;
    if (!done)
        DPM_TRY(DPM_MPI(MPI_Testall(2, own->opening->requests, &done, MPI_STATUSES_IGNORE)));
    *is_open = done;
    if (done && own->opening) {
        own->comm = own->opening->copy;
        MPI_Comm_set_errhandler(own->comm, MPI_ERRORS_RETURN);
        free(own->opening);
        own->opening = NULL;
    }
    return DPM_OK;
}

bool dpm_private_comm_has_come(const dpm_private_comm *private_comm, int rank)
{
    return private_comm->opening && private_comm->opening->roll[rank];
}

/* With a `root` of 0 or more, a new private communicator opens without waiting. */
static int find(MPI_Comm comm, int root, dpm_private_comm **private_comm)
{
    int found = 0;
    DPM_TRY(dpm_require_intracomm(comm));
    pthread_once(&key_made, make_key);
    DPM_TRY(DPM_MPI(MPI_Comm_get_attr(comm, attribute_key, (void *)private_comm, &found)));
    if (found)
        return DPM_OK;

    dpm_private_comm *made = calloc(1, sizeof *made);
    if (!made)
        return dpm_no_memory();
    made->comm = MPI_COMM_NULL;
    MPI_Comm_rank(comm, &made->rank);
    MPI_Comm_size(comm, &made->size);
    int status = root >= 0 && root < made->size ? start_opening(comm, root, made)
                                                : dpm_private_copy(comm, &made->comm);
    if (status == DPM_OK)
        status = DPM_MPI(MPI_Comm_set_attr(comm, attribute_key, made));
    if (status == DPM_OK)
        *private_comm = made;
    else
        delete_attribute(comm, attribute_key, made, NULL);
    return status;
}

int dpm_private_comm_begin(MPI_Comm comm, int root, dpm_private_comm **private_comm)
{
    return find(comm, root, private_comm);
}

bool dpm_is_last_private_comm(MPI_Comm comm)
{
    return last.epoch == epoch && last.comm == comm;
}

int dpm_private_comm_of(MPI_Comm comm, dpm_private_comm **private_comm)
{
    uint64_t now = epoch;
    if (last.epoch != now || last.comm != comm) {
        DPM_TRY(find(comm, -1, private_comm));
        DPM_TRY(dpm_wait(&(dpm_waiting){
            .test = dpm_private_comm_test, .subject = *private_comm, .interruptible = true}));
        last.epoch = now;
        last.comm = comm;
        last.private_comm = *private_comm;
    }
    *private_comm = last.private_comm;
    return DPM_OK;
}
