/* A reusable plan of sends and receives, after bitpit's DataCommunicator. Each
 * exchanger has its own communicator. Cost of a round: one message for each peer.
 * Memory: the buffers, and a record for each peer that was ever set. */
#include "exchanger.h"

#include "error.h"
#include "exchange.h"
#include "runtime.h"
#include "wait.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    int peer;
    dpm_buffer *buffer; /* the caller's; NULL once cleared */
    dpm_buffer *flying; /* MPI's, while active: the same one unless it is continuous */
    MPI_Request request;
    uint64_t messages; /* sent or received, since all last cancelled together */
} slot;

typedef struct {
    slot *slots; /* in rank order */
    int count;
} side_plan;

struct dpm_exchanger {
    MPI_Comm comm;
    int rank, size, tag;
    bool continuous;
    side_plan sides[2];
    side_plan orphans; /* sends that were cancelled locally, and are still in flight */
};

static const char *const side_names[] = {"send to", "receive from"};

void dpm_buffer_release(dpm_buffer *buffer)
{
    if (buffer && --buffer->users == 0)
        free(buffer);
}

/* Zeros, after as much of `from` as fits. */
static dpm_buffer *new_buffer(size_t size, const dpm_buffer *from)
{
    dpm_buffer *buffer = size < SIZE_MAX / 2 ? calloc(1, sizeof *buffer + size + 1) : NULL;
    if (!buffer)
        return NULL;
    buffer->users = 1;
    buffer->size = size;
    if (from)
        memcpy(buffer->data, from->data, from->size < size ? from->size : size);
    return buffer;
}

static int place_of(const side_plan *plan, int peer)
{
    int low = 0, high = plan->count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (plan->slots[middle].peer < peer)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static slot *insert(side_plan *plan, int place, int peer)
{
    slot *slots = realloc(plan->slots, (size_t)(plan->count + 1) * sizeof *slots);
    if (!slots)
        return NULL;
    memmove(slots + place + 1, slots + place, (size_t)(plan->count++ - place) * sizeof *slots);
    slots[place] = (slot){.peer = peer, .request = MPI_REQUEST_NULL};
    plan->slots = slots;
    return &slots[place];
}

static slot *find(const side_plan *plan, int peer)
{
    int place = place_of(plan, peer);
    return place < plan->count && plan->slots[place].peer == peer ? &plan->slots[place] : NULL;
}

static int require_side(const dpm_exchanger *exchanger, dpm_direction side)
{
    if (!exchanger)
        return dpm_fail(DPM_ERR_USAGE, "the exchanger is closed");
    if (side != DPM_SEND && side != DPM_RECEIVE)
        return dpm_fail(DPM_ERR_ARGUMENT, "a side is DPM_SEND or DPM_RECEIVE, not %d", (int)side);
    return DPM_OK;
}

/* The slots that `peer` stands for. Some may be cleared if it is DPM_ALL_PEERS. */
static int select_slots(const dpm_exchanger *exchanger, dpm_direction side, int peer,
                        side_plan *chosen)
{
    DPM_TRY(require_side(exchanger, side));
    *chosen = exchanger->sides[side];
    if (peer == DPM_ALL_PEERS)
        return DPM_OK;
    *chosen = (side_plan){find(chosen, peer), 1};
    if (chosen->slots && chosen->slots->buffer)
        return DPM_OK;
    return dpm_fail(DPM_ERR_ARGUMENT, "the exchanger has no %s rank %d", side_names[side], peer);
}

static int require_idle(side_plan chosen, dpm_direction side)
{
    for (int i = 0; i < chosen.count; i++)
        if (chosen.slots[i].flying)
            return dpm_fail(DPM_ERR_USAGE,
                            "the %s rank %d is in flight; wait for it or cancel it first",
                            side_names[side], chosen.slots[i].peer);
    return DPM_OK;
}

int dpm_exchanger_create(MPI_Comm comm, int tag, int continuous, dpm_exchanger **exchanger)
{
    *exchanger = NULL;
    MPI_Comm own;
    DPM_TRY(dpm_require_intracomm(comm));
    DPM_TRY(dpm_private_copy(comm, &own));
    dpm_exchanger *made = calloc(1, sizeof *made);
    int tags[3] = {tag, ~tag, !made};
    int status = DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, tags, 3, MPI_INT, MPI_MAX, own));
    if (status == DPM_OK && (tags[0] != ~tags[1] || tag < 0 || tag > 32767))
        status = dpm_fail(DPM_ERR_ARGUMENT,
                          "the tag must be from 0 to 32767, and the same on all ranks");
    if (status == DPM_OK && (tags[2] || !made))
        status = dpm_no_memory();
    if (status != DPM_OK) {
        free(made);
        dpm_free_comm(&own);
        return status;
    }
    *made = (dpm_exchanger){.comm = own, .tag = tag, .continuous = continuous != 0};
    MPI_Comm_rank(own, &made->rank);
    MPI_Comm_size(own, &made->size);
    *exchanger = made;
    return DPM_OK;
}

int dpm_exchanger_set(dpm_exchanger *exchanger, dpm_direction side, int peer, size_t size)
{
    DPM_TRY(require_side(exchanger, side));
    if (peer < 0 || peer >= exchanger->size)
        return dpm_fail(DPM_ERR_ARGUMENT, "cannot %s rank %d: the ranks are 0 to %d",
                        side_names[side], peer, exchanger->size - 1);
    side_plan *plan = &exchanger->sides[side];
    slot *own = find(plan, peer);
    own = own ? own : insert(plan, place_of(plan, peer), peer);
    if (!own)
        return dpm_no_memory();
    DPM_TRY(require_idle((side_plan){own, 1}, side));
    if (own->buffer && own->buffer->size == size)
        return DPM_OK;
    dpm_buffer *buffer = new_buffer(size, own->buffer);
    if (!buffer)
        return dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for %zu bytes", exchanger->rank, size);
    dpm_buffer_release(own->buffer);
    own->buffer = buffer;
    return DPM_OK;
}

static void clear_slot(slot *own)
{
    dpm_buffer_release(own->buffer);
    own->buffer = NULL;
}

int dpm_exchanger_clear(dpm_exchanger *exchanger, dpm_direction side, int peer)
{
    side_plan chosen;
    DPM_TRY(select_slots(exchanger, side, peer, &chosen));
    DPM_TRY(require_idle(chosen, side));
    for (int i = 0; i < chosen.count; i++)
        clear_slot(&chosen.slots[i]);
    return DPM_OK;
}

int dpm_exchanger_next_peer(const dpm_exchanger *exchanger, dpm_direction side, int after)
{
    if (require_side(exchanger, side) != DPM_OK || after >= exchanger->size)
        return -1;
    const side_plan *plan = &exchanger->sides[side];
    for (int i = place_of(plan, after + 1); i < plan->count; i++)
        if (plan->slots[i].buffer)
            return plan->slots[i].peer;
    return -1;
}

int dpm_exchanger_share(dpm_exchanger *exchanger, dpm_direction side, int peer, dpm_buffer **buffer)
{
    side_plan chosen;
    if (peer < 0)
        return dpm_fail(DPM_ERR_ARGUMENT, "there is no rank %d", peer);
    DPM_TRY(select_slots(exchanger, side, peer, &chosen));
    *buffer = chosen.slots->buffer;
    (*buffer)->users++;
    return DPM_OK;
}

int dpm_exchanger_buffer(dpm_exchanger *exchanger, dpm_direction side, int peer,
                         dpm_message *buffer)
{
    dpm_buffer *shared = NULL;
    DPM_TRY(dpm_exchanger_share(exchanger, side, peer, &shared));
    *buffer = (dpm_message){peer, shared->data, shared->size};
    shared->users--; /* the exchanger still has it */
    return DPM_OK;
}

/* Tell each peer of a side the size of its buffer, or else its count of messages. */
static int announce(dpm_exchanger *exchanger, dpm_direction side, bool counts, int problem,
                    dpm_parcel **arrivals, int *count)
{
    dpm_exchange_state *state = NULL;
    DPM_TRY(dpm_exchange_state_of(exchanger->comm, &state));
    const side_plan *plan = &exchanger->sides[side];
    dpm_parcel *notices = calloc((size_t)plan->count + 1, sizeof *notices);
    int listed = 0;
    for (int i = 0; notices && i < plan->count; i++) {
        const slot *own = &plan->slots[i];
        if (counts)
            notices[listed++] =
                (dpm_parcel){own->peer, &own->messages, sizeof own->messages, NULL, 0};
        else if (own->buffer)
            notices[listed++] =
                (dpm_parcel){own->peer, &own->buffer->size, sizeof(size_t), NULL, 0};
    }
    int status = dpm_announce(state, DPM_METHOD_AUTO, notices, listed,
                              notices ? problem : dpm_no_memory(), arrivals, count);
    free(notices);
    return status == DPM_OK ? dpm_deliver(state) : status;
}

int dpm_exchanger_discover(dpm_exchanger *exchanger, dpm_direction side)
{
    DPM_TRY(require_side(exchanger, side));
    side_plan *plan = &exchanger->sides[side];
    dpm_parcel *arrivals = NULL;
    int count = 0;
    DPM_TRY(announce(exchanger, side == DPM_SEND ? DPM_RECEIVE : DPM_SEND, false,
                     require_idle(*plan, side), &arrivals, &count));
    for (int i = 0, next = 0; i < plan->count; i++) {
        while (next < count && arrivals[next].rank < plan->slots[i].peer)
            next++;
        if (next == count || arrivals[next].rank != plan->slots[i].peer)
            clear_slot(&plan->slots[i]);
    }
    for (int i = 0; i < count; i++)
        DPM_TRY(dpm_exchanger_set(exchanger, side, arrivals[i].rank,
                                  *(const size_t *)arrivals[i].label));
    return DPM_OK;
}

/* Takes over one use of `buffer`. */
static int post(const dpm_exchanger *exchanger, dpm_direction side, slot *own, dpm_buffer *buffer)
{
    if (!buffer)
        return dpm_no_memory();
    own->flying = buffer;
    own->messages += side == DPM_SEND;
    /* One spare byte shows a message that is too long. Open MPI does not report
     * truncation in a message from a rank to itself. */
    dpm_span span = dpm_span_of(buffer->size + (side == DPM_RECEIVE));
    int status = side == DPM_SEND
                     ? DPM_MPI(MPI_Isend(buffer->data, span.count, span.type, own->peer,
                                         exchanger->tag, exchanger->comm, &own->request))
                     : DPM_MPI(MPI_Irecv(buffer->data, span.count, span.type, own->peer,
                                         exchanger->tag, exchanger->comm, &own->request));
    dpm_span_free(&span);
    return status;
}

int dpm_exchanger_start(dpm_exchanger *exchanger, dpm_direction side, int peer)
{
    side_plan chosen;
    DPM_TRY(select_slots(exchanger, side, peer, &chosen));
    bool continuous = side == DPM_RECEIVE && exchanger->continuous;
    if (!continuous)
        DPM_TRY(require_idle(chosen, side));
    for (slot *own = chosen.slots; chosen.count-- > 0; own++) {
        if (!own->buffer || own->flying)
            continue;
        if (!continuous)
            own->buffer->users++;
        DPM_TRY(post(exchanger, side, own,
                     continuous ? new_buffer(own->buffer->size, NULL) : own->buffer));
    }
    return DPM_OK;
}

static void land(slot *own)
{
    dpm_buffer_release(own->flying);
    own->flying = NULL;
}

static int test_slot(const dpm_exchanger *exchanger, dpm_direction side, slot *own, bool *done)
{
    MPI_Status envelope;
    MPI_Count size = 0;
    int flag = 0, result = MPI_Test(&own->request, &flag, &envelope), kind = MPI_SUCCESS;
    *done = flag || result != MPI_SUCCESS;
    if (!*done)
        return DPM_OK;
    if (side == DPM_SEND) {
        land(own);
        return dpm_check_mpi(result, "MPI_Test");
    }
    own->messages++;
    if (result == MPI_SUCCESS)
        MPI_Get_elements_x(&envelope, MPI_BYTE, &size);
    else
        MPI_Error_class(result, &kind);
    if (result != MPI_SUCCESS || (size_t)size != own->buffer->size) {
        own->request = MPI_REQUEST_NULL;
        land(own);
        DPM_TRY(dpm_check_mpi(kind == MPI_ERR_TRUNCATE ? MPI_SUCCESS : result, "MPI_Test"));
        return dpm_fail(DPM_ERR_ARGUMENT,
                        "rank %d sent %s than the %zu bytes that rank %d expects; "
                        "discover the receives after changing the sends",
                        own->peer,
                        kind == MPI_ERR_TRUNCATE || (size_t)size > own->buffer->size ? "more"
                                                                                     : "fewer",
                        own->buffer->size, exchanger->rank);
    }
    dpm_buffer *read = own->buffer;
    own->buffer = own->flying;
    own->flying = read;
    if (exchanger->continuous)
        return post(exchanger, side, own, read);
    land(own);
    return DPM_OK;
}

typedef struct {
    const dpm_exchanger *exchanger;
    dpm_direction side;
    side_plan left;
    const int *excluded;
    int excluded_count, *found;
} watching;

static int test_all(void *subject, bool *done)
{
    watching *goal = subject;
    for (*done = true; goal->left.count > 0; goal->left.slots++, goal->left.count--) {
        if (goal->left.slots->flying)
            DPM_TRY(test_slot(goal->exchanger, goal->side, goal->left.slots, done));
        if (!*done)
            break;
    }
    return DPM_OK;
}

int dpm_exchanger_wait(dpm_exchanger *exchanger, dpm_direction side, int peer)
{
    watching goal = {.exchanger = exchanger, .side = side};
    DPM_TRY(select_slots(exchanger, side, peer, &goal.left));
    return dpm_wait(&(dpm_waiting){.test = test_all, .subject = &goal, .interruptible = true});
}

static int test_any(void *subject, bool *done)
{
    const watching *goal = subject;
    *done = true;
    for (int i = 0; i < goal->left.count; i++) {
        slot *own = &goal->left.slots[i];
        int k = 0;
        while (k < goal->excluded_count && goal->excluded[k] != own->peer)
            k++;
        if (!own->flying || k < goal->excluded_count)
            continue;
        DPM_TRY(test_slot(goal->exchanger, goal->side, own, done));
        if (*done) {
            *goal->found = own->peer;
            break;
        }
    }
    return DPM_OK;
}

int dpm_exchanger_wait_any(dpm_exchanger *exchanger, dpm_direction side, const int *excluded,
                           int excluded_count, int *peer)
{
    watching goal = {exchanger, side, {0}, excluded, excluded_count, peer};
    *peer = -1;
    DPM_TRY(select_slots(exchanger, side, DPM_ALL_PEERS, &goal.left));
    return dpm_wait(&(dpm_waiting){.test = test_any, .subject = &goal, .interruptible = true});
}

int dpm_exchanger_is_active(const dpm_exchanger *exchanger, dpm_direction side, int peer)
{
    side_plan chosen;
    return select_slots(exchanger, side, peer, &chosen) == DPM_OK &&
           require_idle(chosen, side) != DPM_OK;
}

static void cancel_receive(slot *own)
{
    MPI_Status envelope;
    int cancelled = 0;
    MPI_Cancel(&own->request);
    if (MPI_Wait(&own->request, &envelope) == MPI_SUCCESS)
        MPI_Test_cancelled(&envelope, &cancelled);
    own->request = MPI_REQUEST_NULL;
    own->messages += !cancelled;
    land(own);
}

/* Open MPI cannot cancel a send, so it goes on, and the caller gets a copy. */
static int cancel_send(dpm_exchanger *exchanger, slot *own)
{
    bool done = false;
    DPM_TRY(test_slot(exchanger, DPM_SEND, own, &done));
    if (done)
        return DPM_OK;
    dpm_buffer *copy = new_buffer(own->buffer->size, own->buffer);
    slot *orphan = copy ? insert(&exchanger->orphans, exchanger->orphans.count, own->peer) : NULL;
    if (!orphan) {
        free(copy);
        return dpm_no_memory();
    }
    orphan->flying = own->flying;
    orphan->request = own->request;
    dpm_buffer_release(own->buffer);
    *own = (slot){own->peer, copy, NULL, MPI_REQUEST_NULL, own->messages};
    return DPM_OK;
}

int dpm_exchanger_cancel(dpm_exchanger *exchanger, dpm_direction side, int peer)
{
    side_plan chosen;
    DPM_TRY(select_slots(exchanger, side, peer, &chosen));
    for (slot *own = chosen.slots; chosen.count-- > 0; own++) {
        if (own->flying && side == DPM_RECEIVE)
            cancel_receive(own);
        else if (own->flying)
            DPM_TRY(cancel_send(exchanger, own));
    }
    return DPM_OK;
}

int dpm_exchanger_cancel_together(dpm_exchanger *exchanger)
{
    dpm_parcel *arrivals = NULL;
    int count = 0;
    DPM_TRY(dpm_exchanger_cancel(exchanger, DPM_RECEIVE, DPM_ALL_PEERS));
    DPM_TRY(announce(exchanger, DPM_SEND, true, DPM_OK, &arrivals, &count));
    for (int i = 0; i < count; i++) {
        const slot *own = find(&exchanger->sides[DPM_RECEIVE], arrivals[i].rank);
        for (uint64_t n = own ? own->messages : 0; n < *(const uint64_t *)arrivals[i].label; n++)
            DPM_TRY(dpm_drop_next(arrivals[i].rank, exchanger->tag, exchanger->comm));
    }
    watching orphans = {.exchanger = exchanger, .side = DPM_SEND, .left = exchanger->orphans};
    DPM_TRY(dpm_wait(&(dpm_waiting){.test = test_all, .subject = &orphans}));
    exchanger->orphans.count = 0;
    DPM_TRY(dpm_exchanger_wait(exchanger, DPM_SEND, DPM_ALL_PEERS));
    for (int side = 0; side < 2; side++)
        for (int i = 0; i < exchanger->sides[side].count; i++)
            exchanger->sides[side].slots[i].messages = 0;
    return DPM_OK;
}

int dpm_exchanger_free(dpm_exchanger **exchanger)
{
    dpm_exchanger *spent = *exchanger;
    if (!spent)
        return DPM_OK;
    DPM_TRY(dpm_exchanger_cancel_together(spent));
    for (int side = 0; side < 2; side++) {
        for (int i = 0; i < spent->sides[side].count; i++)
            clear_slot(&spent->sides[side].slots[i]);
        free(spent->sides[side].slots);
    }
    free(spent->orphans.slots);
    dpm_free_comm(&spent->comm);
    free(spent);
    *exchanger = NULL;
    return DPM_OK;
}
