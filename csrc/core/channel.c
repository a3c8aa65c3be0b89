#include "channel.h"

#include "error.h"
#include "runtime.h"

#include <pthread.h>
#include <stdlib.h>

static pthread_once_t key_made = PTHREAD_ONCE_INIT;
static int channel_key = MPI_KEYVAL_INVALID;

/* Checking a communicator and finding its attribute costs a tenth of a small
 * exchange, so each thread remembers its last, until anything changes. */
static _Atomic uint64_t epoch = 1;
static _Thread_local struct {
    uint64_t epoch;
    MPI_Comm comm;
    dpm_channel *channel;
} last;

void dpm_recheck_channels(void)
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

static int destroy_channel(MPI_Comm comm, int key, void *value, void *extra)
{
    (void)comm, (void)key, (void)extra;
    dpm_channel *channel = value;
    int finalised = 0;
    dpm_recheck_channels();
    for (int slot = 0; slot < DPM_SLOT_COUNT; slot++)
        if (channel->slots[slot].state)
            channel->slots[slot].destroy(channel->slots[slot].state);
    /* Open MPI deletes the attributes of MPI_COMM_WORLD after it has finalised. */
    MPI_Finalized(&finalised);
    if (!finalised && !channel->must_last)
        dpm_free_comm(&channel->comm);
    free(channel);
    return MPI_SUCCESS;
}

void *dpm_channel_state(dpm_channel *channel, dpm_slot slot, size_t size, void (*destroy)(void *))
{
    if (!channel->slots[slot].state) {
        channel->slots[slot].state = calloc(1, size);
        channel->slots[slot].destroy = destroy;
    }
    return channel->slots[slot].state;
}

static void make_key(void)
{
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, destroy_channel, &channel_key, NULL);
}

static int find_channel(MPI_Comm comm, dpm_channel **channel)
{
    int found = 0;
    DPM_TRY(dpm_require_intracomm(comm));
    pthread_once(&key_made, make_key);
    DPM_TRY(DPM_MPI(MPI_Comm_get_attr(comm, channel_key, (void *)channel, &found)));
    if (found)
        return DPM_OK;

    MPI_Comm copy;
    DPM_TRY(dpm_private_copy(comm, &copy));
    dpm_channel *made = calloc(1, sizeof *made);
    int status = made ? DPM_MPI(MPI_Comm_set_attr(comm, channel_key, made)) : dpm_no_memory();
    if (status != DPM_OK) {
        free(made);
        dpm_free_comm(&copy);
        return status;
    }
    made->comm = copy;
    MPI_Comm_rank(copy, &made->rank);
    MPI_Comm_size(copy, &made->size);
    *channel = made;
    return DPM_OK;
}

int dpm_channel_of(MPI_Comm comm, dpm_channel **channel)
{
    uint64_t now = epoch;
    if (last.epoch != now || last.comm != comm) {
        DPM_TRY(find_channel(comm, channel));
        last.epoch = now;
        last.comm = comm;
        last.channel = *channel;
    }
    *channel = last.channel;
    return DPM_OK;
}
