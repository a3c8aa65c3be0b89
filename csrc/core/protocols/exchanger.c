/* A reusable plan of sends and receives, after bitpit's DataCommunicator. Each
 * exchanger has its own communicator. Cost of a round: one message for each peer.
 * Memory: the buffers, and a record for each peer that was ever set.
 *
 * Open MPI writes past the end of a receive that is too short. So two peers agree on
 * the size of the next message: that of the last one, or the one that they discovered.
 * A receive is always posted with the agreed size, and into spare memory if its buffer
 * has another. A send of another size follows an empty notice, which takes its place
 * in the posted receive and makes the receiver probe for the size. */
#include "protocols/exchanger.h"

#include "base/checks.h"
#include "base/error.h"
#include "base/wait.h"
#include "protocols/exchange.h"

#include <stdlib.h>
#include <string.h>

static const size_t unknown_size = SIZE_MAX; /* after a notice */

/* How long a wait stays for a send that follows a notice. */
static const double patience_seconds = 10e-3, patience_seconds_per_byte = 10e-9;

/* What both ends know of the traffic from one to the other. */
typedef struct {
    uint64_t messages; /* sent or received, with notices, since all last cancelled together */
    size_t agreed_size;
} stream;

typedef struct {
    int peer;
    dpm_buffer *buffer; /* the caller's; NULL once cleared */
    /* MPI's, while active: the same one, except for a continuous receive or after a notice. */
    dpm_buffer *flying;
    /* A continuous receive's earlier buffer, to be used again once its views have gone. */
    dpm_buffer *viewed;
    MPI_Request request;
    stream stream;
    void *spare;     /* of a receive whose buffer does not have the agreed size */
    double leave_at; /* of a send that follows a notice; 0 until it is waited for */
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
    side_plan orphans; /* sends that are no longer active, but still in flight */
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
    dpm_buffer *buffer = size < SIZE_MAX / 2 ? calloc(1, sizeof *buffer + size) : NULL;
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

static slot *find_or_insert(side_plan *plan, int peer)
{
    slot *own = find(plan, peer);
    return own ? own : insert(plan, place_of(plan, peer), peer);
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
    slot *own = find_or_insert(&exchanger->sides[side], peer);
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

/* Tell each peer of a side the size of its buffer, or else its stream. */
static int announce(dpm_exchanger *exchanger, dpm_direction side, bool streams, int problem,
                    dpm_parcel **arrivals, int *count)
{
    dpm_exchange_state *state = NULL;
    DPM_TRY(dpm_exchange_state_of(exchanger->comm, &state));
    const side_plan *plan = &exchanger->sides[side];
    dpm_parcel *notices = calloc((size_t)plan->count + 1, sizeof *notices);
    int listed = 0;
    for (int i = 0; notices && i < plan->count; i++) {
        const slot *own = &plan->slots[i];
        if (streams)
            notices[listed++] = (dpm_parcel){own->peer, &own->stream, sizeof own->stream, NULL, 0};
        else if (own->buffer)
            notices[listed++] =
                (dpm_parcel){own->peer, &own->buffer->size, sizeof(size_t), NULL, 0};
    }
    int status = dpm_announce(state, DPM_METHOD_AUTO, notices, listed,
                              notices ? problem : dpm_no_memory(), arrivals, count);
    free(notices);
    return status == DPM_OK ? dpm_deliver(state) : status;
}

/* After a discovery both ends have equal buffers. Their size can become the agreed one
 * only if no message is on its way and no receive is posted. Collective. */
static int agree_on_sizes(dpm_exchanger *exchanger, int problem)
{
    const side_plan *sends = &exchanger->sides[DPM_SEND],
                    *receives = &exchanger->sides[DPM_RECEIVE];
    int64_t unsettled = problem != DPM_OK;
    for (int i = 0; i < sends->count; i++)
        unsettled += (int64_t)sends->slots[i].stream.messages;
    for (int i = 0; i < receives->count; i++)
        unsettled +=
            (receives->slots[i].flying != NULL) - (int64_t)receives->slots[i].stream.messages;
    DPM_TRY(
        DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &unsettled, 1, MPI_INT64_T, MPI_SUM, exchanger->comm)));
    for (int side = 0; side < 2 && unsettled == 0; side++) {
        for (int i = 0; i < exchanger->sides[side].count; i++) {
            slot *own = &exchanger->sides[side].slots[i];
            if (own->buffer)
                own->stream.agreed_size = own->buffer->size;
        }
    }
    return problem;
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
    int status = DPM_OK;
    for (int i = 0; i < count && status == DPM_OK; i++)
        status = dpm_exchanger_set(exchanger, side, arrivals[i].rank,
                                   *(const size_t *)arrivals[i].label);
    return agree_on_sizes(exchanger, status);
}

static void land(slot *own)
{
    dpm_buffer_release(own->flying);
    dpm_buffer_release(own->viewed);
    free(own->spare);
    own->flying = own->viewed = own->spare = NULL;
}

static int notice_tag(const dpm_exchanger *exchanger)
{
    return exchanger->tag ^ 1;
}

/* Give MPI the receive of an active slot, unless its size is still unknown. */
static int post_receive(const dpm_exchanger *exchanger, slot *own)
{
    size_t size = own->stream.agreed_size;
    if (size == unknown_size)
        return DPM_OK;
    bool fits = size == own->flying->size;
    own->spare = fits ? NULL : malloc(size + 1);
    if (!fits && !own->spare) {
        land(own);
        return dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for %zu bytes from rank %d",
                        exchanger->rank, size, own->peer);
    }
    dpm_span span = dpm_span_of(size);
    int status = DPM_MPI(MPI_Irecv(fits ? own->flying->data : own->spare, span.count, span.type,
                                   own->peer, MPI_ANY_TAG, exchanger->comm, &own->request));
    dpm_span_free(&span);
    return status;
}

static int start_receive(const dpm_exchanger *exchanger, slot *own)
{
    own->flying = exchanger->continuous ? new_buffer(own->buffer->size, NULL) : own->buffer;
    if (!own->flying)
        return dpm_no_memory();
    if (!exchanger->continuous)
        own->buffer->users++;
    return post_receive(exchanger, own);
}

static int reap_orphans(side_plan *orphans)
{
    for (int i = orphans->count - 1; i >= 0; i--) {
        bool done = false;
        DPM_TRY(dpm_test_request(&orphans->slots[i].request, &done));
        if (done) {
            land(&orphans->slots[i]);
            orphans->slots[i] = orphans->slots[--orphans->count];
        }
    }
    return DPM_OK;
}

static int send_notice(const dpm_exchanger *exchanger, slot *own)
{
    MPI_Request request;
    own->stream = (stream){own->stream.messages + 1, own->buffer->size};
    own->leave_at = 0;
    DPM_TRY(DPM_MPI(
        MPI_Isend(NULL, 0, MPI_BYTE, own->peer, notice_tag(exchanger), exchanger->comm, &request)));
    return DPM_MPI(MPI_Request_free(&request));
}

static int start_send(dpm_exchanger *exchanger, slot *own)
{
    if (own->buffer->size == own->stream.agreed_size) {
        own->flying = own->buffer;
        own->buffer->users++;
    } else {
        DPM_TRY(reap_orphans(&exchanger->orphans));
        own->flying = new_buffer(own->buffer->size, own->buffer); /* test_send says why */
        DPM_TRY(own->flying ? send_notice(exchanger, own) : dpm_no_memory());
    }
    own->stream.messages++;
    dpm_span span = dpm_span_of(own->flying->size);
    int status = DPM_MPI(MPI_Isend(own->flying->data, span.count, span.type, own->peer,
                                   exchanger->tag, exchanger->comm, &own->request));
    dpm_span_free(&span);
    return status;
}

int dpm_exchanger_start(dpm_exchanger *exchanger, dpm_direction side, int peer)
{
    side_plan chosen;
    DPM_TRY(select_slots(exchanger, side, peer, &chosen));
    if (side == DPM_SEND || !exchanger->continuous)
        DPM_TRY(require_idle(chosen, side));
    for (slot *own = chosen.slots; chosen.count-- > 0; own++)
        if (own->buffer && !own->flying)
            DPM_TRY(side == DPM_SEND ? start_send(exchanger, own) : start_receive(exchanger, own));
    return DPM_OK;
}

/* Count what a receive has taken, and return whether that was a notice. */
static bool count_arrival(const dpm_exchanger *exchanger, slot *own, const MPI_Status *envelope)
{
    own->stream.messages++;
    if (envelope->MPI_TAG != notice_tag(exchanger))
        return false;
    own->stream.agreed_size = unknown_size;
    free(own->spare);
    own->spare = NULL;
    return true;
}

/* Take an active receive past a notice. A message that has arrived stays with its request. */
static int follow_notice(const dpm_exchanger *exchanger, slot *own)
{
    dpm_expected next = {.comm = exchanger->comm, .source = own->peer, .tag = exchanger->tag};
    if (own->stream.agreed_size != unknown_size) {
        int arrived = 0;
        DPM_TRY(DPM_MPI(MPI_Request_get_status(own->request, &arrived, &next.status)));
        if (!arrived || next.status.MPI_TAG != notice_tag(exchanger))
            return DPM_OK;
        DPM_TRY(DPM_MPI(MPI_Wait(&own->request, &next.status)));
        count_arrival(exchanger, own, &next.status);
    }
    bool found = false;
    DPM_TRY(dpm_test_arrival(&next, &found));
    if (!found)
        return DPM_OK;
    MPI_Count size = 0;
    MPI_Get_elements_x(&next.status, MPI_BYTE, &size);
    own->stream.agreed_size = (size_t)size;
    return post_receive(exchanger, own);
}

/* Post a continuous receive again, into a buffer that nobody has a view of. */
static int continue_receive(const dpm_exchanger *exchanger, slot *own)
{
    if (own->flying->users > 1) {
        dpm_buffer *older = own->viewed;
        own->viewed = own->flying;
        own->flying = older;
        if (!older || older->users > 1) {
            dpm_buffer_release(older);
            own->flying = new_buffer(own->buffer->size, NULL);
        }
    }
    if (own->flying)
        return post_receive(exchanger, own);
    land(own);
    return dpm_no_memory();
}

static int test_receive(const dpm_exchanger *exchanger, slot *own, bool *done)
{
    *done = false;
    if (own->stream.agreed_size == unknown_size)
        return follow_notice(exchanger, own);
    MPI_Status envelope;
    int arrived = 0, status = DPM_MPI(MPI_Test(&own->request, &arrived, &envelope));
    if (status != DPM_OK) {
        own->request = MPI_REQUEST_NULL;
        own->stream.messages++;
        land(own);
        return status;
    }
    if (!arrived || count_arrival(exchanger, own, &envelope))
        return DPM_OK;
    *done = true;
    if (own->spare) {
        land(own);
        return dpm_fail(DPM_ERR_ARGUMENT,
                        "rank %d sent %s than the %zu bytes that rank %d expects; "
                        "discover the receives after changing the sends",
                        own->peer, own->stream.agreed_size > own->buffer->size ? "more" : "fewer",
                        own->buffer->size, exchanger->rank);
    }
    dpm_buffer *read = own->buffer;
    own->buffer = own->flying;
    own->flying = read;
    if (exchanger->continuous)
        return continue_receive(exchanger, own);
    land(own);
    return DPM_OK;
}

/* Make a send inactive while it goes on. If MPI has the caller's buffer, the caller gets a copy. */
static int leave_send(dpm_exchanger *exchanger, slot *own)
{
    bool is_shared = own->flying == own->buffer;
    dpm_buffer *copy = is_shared ? new_buffer(own->buffer->size, own->buffer) : NULL;
    slot *orphan = copy || !is_shared
                       ? insert(&exchanger->orphans, exchanger->orphans.count, own->peer)
                       : NULL;
    if (!orphan) {
        free(copy);
        return dpm_no_memory();
    }
    orphan->flying = own->flying;
    orphan->request = own->request;
    own->flying = NULL;
    own->request = MPI_REQUEST_NULL;
    if (is_shared) {
        dpm_buffer_release(own->buffer);
        own->buffer = copy;
    }
    return DPM_OK;
}

/* A send that follows a notice is received only while its peer is in a wait of the
 * exchanger, and the peer may be waiting for this rank elsewhere. So such a send is
 * made from a copy, which can be left behind. */
static int test_send(dpm_exchanger *exchanger, slot *own, bool *done)
{
    int status = dpm_test_request(&own->request, done);
    if (status != DPM_OK || *done) {
        land(own);
        return status;
    }
    if (own->flying == own->buffer)
        return DPM_OK;
    const side_plan *receives = &exchanger->sides[DPM_RECEIVE];
    for (int i = 0; i < receives->count; i++)
        if (receives->slots[i].flying)
            DPM_TRY(follow_notice(exchanger, &receives->slots[i]));
    double now = dpm_seconds();
    if (own->leave_at == 0)
        own->leave_at =
            now + patience_seconds + patience_seconds_per_byte * (double)own->flying->size;
    *done = now > own->leave_at;
    return *done ? leave_send(exchanger, own) : DPM_OK;
}

static int test_slot(dpm_exchanger *exchanger, dpm_direction side, slot *own, bool *done)
{
    return side == DPM_SEND ? test_send(exchanger, own, done) : test_receive(exchanger, own, done);
}

typedef struct {
    dpm_exchanger *exchanger;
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

static int cancel_receive(const dpm_exchanger *exchanger, slot *own)
{
    MPI_Status envelope = {.MPI_TAG = exchanger->tag};
    int cancelled = 0;
    DPM_TRY(follow_notice(exchanger, own));
    if (own->request != MPI_REQUEST_NULL) {
        MPI_Cancel(&own->request);
        if (MPI_Wait(&own->request, &envelope) == MPI_SUCCESS)
            MPI_Test_cancelled(&envelope, &cancelled);
        if (!cancelled)
            count_arrival(exchanger, own, &envelope);
    }
    own->request = MPI_REQUEST_NULL;
    land(own);
    return DPM_OK;
}

/* Open MPI cannot cancel a send. */
static int cancel_send(dpm_exchanger *exchanger, slot *own)
{
    bool done = false;
    DPM_TRY(test_send(exchanger, own, &done));
    return done ? DPM_OK : leave_send(exchanger, own);
}

int dpm_exchanger_cancel(dpm_exchanger *exchanger, dpm_direction side, int peer)
{
    side_plan chosen;
    DPM_TRY(select_slots(exchanger, side, peer, &chosen));
    for (slot *own = chosen.slots; chosen.count-- > 0; own++) {
        if (own->flying)
            DPM_TRY(side == DPM_SEND ? cancel_send(exchanger, own)
                                     : cancel_receive(exchanger, own));
    }
    return DPM_OK;
}

static int test_no_orphans(void *subject, bool *done)
{
    side_plan *orphans = subject;
    DPM_TRY(reap_orphans(orphans));
    *done = orphans->count == 0;
    return DPM_OK;
}

int dpm_exchanger_cancel_together(dpm_exchanger *exchanger)
{
    dpm_parcel *arrivals = NULL;
    int count = 0;
    DPM_TRY(dpm_exchanger_cancel(exchanger, DPM_RECEIVE, DPM_ALL_PEERS));
    DPM_TRY(announce(exchanger, DPM_SEND, true, DPM_OK, &arrivals, &count));
    for (int i = 0; i < count; i++) {
        const stream *sent = arrivals[i].label;
        slot *own = find_or_insert(&exchanger->sides[DPM_RECEIVE], arrivals[i].rank);
        if (!own)
            return dpm_no_memory();
        for (; own->stream.messages < sent->messages; own->stream.messages++)
            DPM_TRY(dpm_drop_next(own->peer, MPI_ANY_TAG, exchanger->comm));
        own->stream.agreed_size = sent->agreed_size;
    }
    DPM_TRY(dpm_exchanger_wait(exchanger, DPM_SEND, DPM_ALL_PEERS));
    DPM_TRY(dpm_wait(&(dpm_waiting){.test = test_no_orphans, .subject = &exchanger->orphans}));
    for (int side = 0; side < 2; side++)
        for (int i = 0; i < exchanger->sides[side].count; i++)
            exchanger->sides[side].slots[i].stream.messages = 0;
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
