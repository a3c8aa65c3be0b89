/* The tree rollup. Each rank waits for one bucket from each child, joins them to
 * its own payload and sends one bucket to its parent. Cost: ceil(log_fanout p)
 * rounds, and at most `fanout` messages into any rank.
 *
 * Ranks are counted round from the root, and a subtree is a run of them. So a
 * bucket's payloads are neighbours in rank order, and can be combined, except
 * where the count wraps.
 *
 * Every message names its rollup. One for a later rollup is kept, and one for a
 * rollup that is over is dropped.
 *
 * A missing rank hides its subtree. So where there is a timeout, a rank that is
 * held up tells the root directly which ranks it has heard from. */
#include "protocols/rollup.h"

#include "base/error.h"
#include "base/private_comm.h"
#include "base/transfer.h"
#include "base/wait.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_FANOUT = 8 };
static const double longest_silence_seconds = 0.05;

/* The payload of one rank, or the combined one of `count` ranks. */
typedef struct {
    int first, count;
    int flavour; /* or -1 - r, if the combine function failed on rank r */
    int owned;
    size_t size;
    void *data;
} part;

/* On the wire this is followed by the parts, and then by their data. */
typedef struct letter {
    _Alignas(16) uint64_t sequence;
    int root, fanout, is_report, part_count;
    size_t size;
    MPI_Request request; /* local, as is the next */
    struct letter *next;
} letter;

typedef struct {
    dpm_private_comm *private_comm;
    uint64_t begun;
    dpm_rollup *active;
    letter *early, *outbox;
} rollup_state;

struct dpm_rollup {
    rollup_state *state; /* NULL once it is over */
    dpm_rollup *next;
    uint64_t sequence;
    int rank, size, root, fanout, parent, children, buckets, messages;
    dpm_combine combine;
    void *context;
    double deadline, report_at;
    int reported; /* the parts that the root was last told of */
    part *parts;
    int part_count;
    letter *received, *sent;
    bool *present; /* by rank, on a root with a timeout */
    int status;
    char *message;
};

static size_t padded(size_t size)
{
    return (size + 15) & ~(size_t)15;
}

static part *parts_of(letter *bucket)
{
    return (part *)(bucket + 1);
}

static void free_letters(letter *list)
{
    while (list) {
        letter *next = list->next;
        free(list);
        list = next;
    }
}

static void place_in_tree(dpm_rollup *rollup)
{
    int own = (rollup->rank - rollup->root + rollup->size) % rollup->size;
    int leader = 0, below = rollup->size - 1;
    rollup->parent = -1;
    while (leader != own) {
        dpm_range run = {0, 0};
        for (int child = 0; leader + 1 + run.stop <= own; child++)
            run = dpm_block(below, rollup->fanout, child);
        rollup->parent = (leader + rollup->root) % rollup->size;
        leader += 1 + (int)run.start;
        below = (int)(run.stop - run.start) - 1;
    }
    rollup->children = below < rollup->fanout ? below : rollup->fanout;
}

static int add_parts(dpm_rollup *rollup, const part *parts, int count)
{
    part *all = realloc(rollup->parts, (size_t)(rollup->part_count + count) * sizeof *all);
    if (!all)
        return dpm_no_memory();
    memcpy(all + rollup->part_count, parts, (size_t)count * sizeof *all);
    rollup->parts = all;
    rollup->part_count += count;
    return DPM_OK;
}

static void finish(dpm_rollup *rollup, int status)
{
    dpm_rollup **link = &rollup->state->active;
    while (*link && *link != rollup)
        link = &(*link)->next;
    if (*link)
        *link = rollup->next;
    /* Messages may still come, and must find their communicator. */
    rollup->state->private_comm->must_last |= rollup->deadline > 0 || status != DPM_OK;
    rollup->state = NULL;
    rollup->status = status;
    rollup->message = status == DPM_OK ? NULL : strdup(dpm_error_message());
}

static int take(dpm_rollup *rollup, letter *bucket)
{
    bucket->next = rollup->received;
    rollup->received = bucket;
    rollup->messages++;
    if (bucket->root != rollup->root || bucket->fanout != rollup->fanout)
        return dpm_fail(DPM_ERR_ARGUMENT, "the ranks gave different roots or fan-outs to a rollup");
    part *parts = parts_of(bucket);
    char *data = (char *)(parts + bucket->part_count);
    for (int i = 0; i < bucket->part_count; data += padded(parts[i++].size)) {
        parts[i].data = data;
        for (int rank = 0; rollup->present && rank < parts[i].count; rank++)
            rollup->present[parts[i].first + rank] = true;
    }
    if (bucket->is_report)
        return DPM_OK;
    rollup->buckets++;
    return add_parts(rollup, parts, bucket->part_count);
}

static void deliver(rollup_state *state, letter *bucket)
{
    dpm_rollup *rollup = state->active;
    while (rollup && rollup->sequence != bucket->sequence)
        rollup = rollup->next;
    if (rollup) {
        int status = take(rollup, bucket);
        if (status != DPM_OK)
            finish(rollup, status);
    } else if (bucket->sequence >= state->begun) {
        bucket->next = state->early;
        state->early = bucket;
    } else {
        free(bucket);
    }
}

static int receive_one(rollup_state *state, bool *found)
{
    MPI_Message message;
    MPI_Status envelope;
    MPI_Count size = 0;
    int flag = 0;
    DPM_TRY(DPM_MPI(MPI_Improbe(MPI_ANY_SOURCE, DPM_TAG_ROLLUP, state->private_comm->comm, &flag,
                                &message, &envelope)));
    *found = flag;
    if (!flag)
        return DPM_OK;
    MPI_Get_elements_x(&envelope, MPI_BYTE, &size);
    letter *bucket = malloc((size_t)size);
    if (!bucket)
        return dpm_no_memory();
    dpm_span span = dpm_span_of((size_t)size);
    int status = DPM_MPI(MPI_Mrecv(bucket, span.count, span.type, &message, MPI_STATUS_IGNORE));
    dpm_span_free(&span);
    if (status == DPM_OK)
        deliver(state, bucket);
    else
        free(bucket);
    return status;
}

/* The letter stays in the outbox until MPI is done with it. */
static int send_letter(dpm_rollup *rollup, bool is_report)
{
    size_t size = sizeof(letter) + (size_t)rollup->part_count * sizeof(part);
    for (int i = 0; i < rollup->part_count && !is_report; i++)
        size += padded(rollup->parts[i].size);
    /* The head is there twice, because MPI must not see the local fields change. */
    letter *wrapper = malloc(sizeof(letter) + size);
    if (!wrapper)
        return dpm_no_memory();
    letter *bucket = wrapper + 1;
    *bucket = (letter){rollup->sequence,   rollup->root, rollup->fanout,   is_report,
                       rollup->part_count, size,         MPI_REQUEST_NULL, NULL};
    char *data = (char *)(parts_of(bucket) + rollup->part_count);
    for (int i = 0; i < rollup->part_count; i++) {
        part own = rollup->parts[i];
        parts_of(bucket)[i] =
            (part){own.first, own.count, own.flavour, 0, is_report ? 0 : own.size, NULL};
        if (is_report || own.size == 0)
            continue;
        memset(data + padded(own.size) - 16, 0, 16);
        memcpy(data, own.data, own.size);
        data += padded(own.size);
    }
    *wrapper = *bucket;
    wrapper->next = rollup->state->outbox;
    rollup->state->outbox = wrapper;
    rollup->sent = is_report ? rollup->sent : wrapper;
    dpm_span span = dpm_span_of(size);
    /* With a timeout, a rank must know whether its parent is there. */
    int result = (rollup->deadline > 0 && !is_report ? MPI_Issend : MPI_Isend)(
        bucket, span.count, span.type, is_report ? rollup->root : rollup->parent, DPM_TAG_ROLLUP,
        rollup->state->private_comm->comm, &wrapper->request);
    dpm_span_free(&span);
    return dpm_check_mpi(result, "MPI_Isend");
}

static int by_first(const void *a, const void *b)
{
    return ((const part *)a)->first - ((const part *)b)->first;
}

static void release(part *spent)
{
    if (spent->owned)
        free(spent->data);
}

static void combine_into(const dpm_rollup *rollup, part *left, part *right)
{
    part both = {left->first, left->count + right->count, left->flavour, 1, 0, NULL};
    dpm_message from = {left->first, left->data, left->size};
    dpm_message with = {right->first, right->data, right->size}, result = {left->first, NULL, 0};
    if (left->flavour < 0 || right->flavour < 0) {
        both.flavour = left->flavour < 0 ? left->flavour : right->flavour;
    } else if (rollup->combine(rollup->context, &from, &with, &result) != 0) {
        both.flavour = -1 - rollup->rank;
    } else {
        both.data = result.data;
        both.size = result.size;
    }
    release(left);
    release(right);
    *left = both;
}

static void join(dpm_rollup *rollup)
{
    part *parts = rollup->parts;
    qsort(parts, (size_t)rollup->part_count, sizeof *parts, by_first);
    int last = 0;
    for (int i = 1; i < rollup->part_count; i++) {
        if (rollup->combine && parts[last].first + parts[last].count == parts[i].first)
            combine_into(rollup, &parts[last], &parts[i]);
        else
            parts[++last] = parts[i];
    }
    rollup->part_count = last + 1;
}

static int time_out(const dpm_rollup *rollup)
{
    char list[256] = "";
    size_t length = 0;
    int missing = 0;
    for (int rank = 0; rank < rollup->size; rank++)
        if (!rollup->present[rank] && missing++ < 16)
            length += (size_t)snprintf(list + length, 14, "%s%d", length ? ", " : "", rank);
    if (missing == 0)
        return dpm_fail(DPM_ERR_TIMEOUT, "the rollup timed out with its data still on the way");
    return dpm_fail(DPM_ERR_TIMEOUT, "the rollup timed out: %d of %d ranks are missing: %s%s",
                    missing, rollup->size, list, missing > 16 ? ", ..." : "");
}

/* Returns an error, or sets *over. Deadlines count only once the inbox is empty. */
static int advance(dpm_rollup *rollup, bool inbox_is_empty, bool *over)
{
    bool is_root = rollup->parent < 0;
    if (!rollup->sent && rollup->buckets == rollup->children) {
        join(rollup);
        *over = is_root;
        if (is_root && rollup->parts[0].flavour < 0)
            return dpm_fail(DPM_ERR_MEMBER, "rank %d failed in a rollup's combine function",
                            -1 - rollup->parts[0].flavour);
        if (is_root)
            return DPM_OK;
        rollup->reported = 0;
        DPM_TRY(send_letter(rollup, false));
    }
    if (rollup->sent)
        DPM_TRY(dpm_test_request(&rollup->sent->request, over));
    if (*over || rollup->deadline == 0 || !inbox_is_empty)
        return DPM_OK;
    double now = dpm_seconds();
    *over = now > rollup->deadline;
    if (is_root)
        return *over ? time_out(rollup) : DPM_OK;
    if (now < rollup->report_at || rollup->reported == rollup->part_count)
        return DPM_OK;
    rollup->reported = rollup->part_count;
    /* A small bucket arrives without this rank's help, so the rank need not stay. */
    *over |= rollup->sent && rollup->sent->size <= DPM_EAGER_BYTES;
    return send_letter(rollup, true);
}

static void empty_outbox(rollup_state *state)
{
    for (letter **link = &state->outbox; *link;) {
        letter *wrapper = *link;
        const dpm_rollup *user = state->active;
        while (user && user->sent != wrapper)
            user = user->next;
        bool done = false;
        if (!user && dpm_test_request(&wrapper->request, &done) == DPM_OK && done) {
            *link = wrapper->next;
            free(wrapper);
        } else {
            link = &wrapper->next;
        }
    }
}

static void advance_all(rollup_state *state, bool inbox_is_empty)
{
    for (dpm_rollup *rollup = state->active, *next; rollup; rollup = next) {
        bool over = false;
        next = rollup->next;
        int status = advance(rollup, inbox_is_empty, &over);
        if (over || status != DPM_OK)
            finish(rollup, status);
    }
}

/* Before the private communicator is open nothing can be sent, but deadlines hold. */
static void expire_all(rollup_state *state)
{
    for (dpm_rollup *rollup = state->active, *next; rollup; rollup = next) {
        next = rollup->next;
        if (dpm_seconds() <= rollup->deadline + longest_silence_seconds)
            continue;
        for (int rank = 0; rollup->present && rank < rollup->size; rank++)
            rollup->present[rank] |= dpm_private_comm_has_come(state->private_comm, rank);
        finish(rollup, rollup->present ? time_out(rollup) : DPM_OK);
    }
}

/* Any rollup's test drives them all, so that ranks may wait in different orders. */
static int progress(rollup_state *state)
{
    bool is_open = false;
    DPM_TRY(dpm_private_comm_test(state->private_comm, &is_open));
    if (!is_open) {
        expire_all(state);
        return DPM_OK;
    }
    advance_all(state, false);
    for (int misses = 0; misses < 2 && (state->active || state->private_comm->must_last);) {
        bool found = false;
        DPM_TRY(receive_one(state, &found));
        misses = found ? 0 : misses + 1;
        advance_all(state, misses == 2);
    }
    empty_outbox(state);
    return DPM_OK;
}

static void destroy_state(void *subject)
{
    rollup_state *state = subject;
    while (state->active)
        finish(state->active, dpm_fail(DPM_ERR_USAGE, "the rollup's communicator was freed"));
    free_letters(state->early);
    free(state); /* MPI may still read what is in the outbox */
}

static int state_of(MPI_Comm comm, int root, bool has_deadline, rollup_state **state)
{
    dpm_private_comm *private_comm = NULL;
    DPM_TRY(has_deadline ? dpm_private_comm_begin(comm, root, &private_comm)
                         : dpm_private_comm_of(comm, &private_comm));
    *state = dpm_private_comm_state(private_comm, DPM_SLOT_ROLLUP, sizeof **state, destroy_state);
    if (!*state)
        return dpm_no_memory();
    (*state)->private_comm = private_comm;
    return DPM_OK;
}

static int start(dpm_rollup *rollup, part own, double timeout_seconds)
{
    rollup_state *state = rollup->state;
    rollup->next = state->active;
    state->active = rollup;
    place_in_tree(rollup);
    if (timeout_seconds >= 0) {
        rollup->deadline = dpm_seconds() + timeout_seconds;
        rollup->report_at = dpm_seconds() + fmin(timeout_seconds / 4, longest_silence_seconds);
    }
    if (timeout_seconds >= 0 && rollup->parent < 0) {
        rollup->present = calloc((size_t)rollup->size, sizeof *rollup->present);
        if (!rollup->present)
            return dpm_no_memory();
        rollup->present[rollup->rank] = true;
    }
    DPM_TRY(add_parts(rollup, &own, 1));
    letter *early = state->early;
    state->early = NULL;
    for (letter *next; early; early = next) {
        next = early->next;
        deliver(state, early);
    }
    return progress(state);
}

int dpm_rollup_begin_flavoured(MPI_Comm comm, const void *data, size_t size, int flavour, int root,
                               int fanout, dpm_combine combine, void *context,
                               double timeout_seconds, dpm_rollup **rollup)
{
    rollup_state *state = NULL;
    *rollup = NULL;
    DPM_TRY(state_of(comm, root, timeout_seconds >= 0, &state));
    const dpm_private_comm *private_comm = state->private_comm;
    if (root < 0 || root >= private_comm->size)
        return dpm_fail(DPM_ERR_ARGUMENT, "the root is %d, but the ranks are 0 to %d", root,
                        private_comm->size - 1);
    if (fanout < 0 || (size > 0 && !data) || isnan(timeout_seconds))
        return dpm_fail(DPM_ERR_ARGUMENT, "a rollup needs its data, a fan-out of 0 or more, and a "
                                          "timeout that is a number");
    dpm_rollup *made = malloc(sizeof *made);
    if (!made)
        return dpm_no_memory();
    *made = (dpm_rollup){.state = state,
                         .sequence = state->begun++,
                         .rank = private_comm->rank,
                         .size = private_comm->size,
                         .root = root,
                         .fanout = fanout ? fanout : DEFAULT_FANOUT,
                         .combine = combine,
                         .context = context};
    int status =
        start(made, (part){private_comm->rank, 1, flavour, 0, size, (void *)data}, timeout_seconds);
    if (status != DPM_OK)
        dpm_rollup_free(&made);
    *rollup = made;
    return status;
}

int dpm_rollup_begin(MPI_Comm comm, const void *data, size_t size, int root, int fanout,
                     dpm_combine combine, void *context, double timeout_seconds,
                     dpm_rollup **rollup)
{
    return dpm_rollup_begin_flavoured(comm, data, size, 0, root, fanout, combine, context,
                                      timeout_seconds, rollup);
}

static int test_over(void *subject, bool *done)
{
    dpm_rollup *rollup = subject;
    if (rollup->state)
        DPM_TRY(progress(rollup->state));
    *done = !rollup->state;
    if (rollup->status != DPM_OK)
        dpm_set_message("%s", rollup->message ? rollup->message : "the rollup failed");
    return rollup->status;
}

int dpm_rollup_test(dpm_rollup *rollup, int *done)
{
    bool over = false;
    int status = test_over(rollup, &over);
    *done = over;
    return status;
}

int dpm_rollup_wait(dpm_rollup *rollup)
{
    return dpm_wait(&(dpm_waiting){.test = test_over, .subject = rollup, .interruptible = true});
}

int dpm_rollup_count(const dpm_rollup *rollup)
{
    return !rollup->state && rollup->status == DPM_OK && rollup->parent < 0 ? rollup->part_count
                                                                            : 0;
}

dpm_message dpm_rollup_result(const dpm_rollup *rollup, int index)
{
    if (index < 0 || index >= dpm_rollup_count(rollup))
        return (dpm_message){-1, NULL, 0};
    const part *result = &rollup->parts[index];
    return (dpm_message){result->first, result->data, result->size};
}

int dpm_rollup_flavour(const dpm_rollup *rollup, int index)
{
    return rollup->parts[index].flavour;
}

int dpm_rollup_messages(const dpm_rollup *rollup)
{
    return rollup->messages;
}

int dpm_rollup_is_missing(const dpm_rollup *rollup, int rank)
{
    return rollup->present && rank >= 0 && rank < rollup->size && !rollup->present[rank];
}

void dpm_rollup_free(dpm_rollup **rollup)
{
    dpm_rollup *spent = *rollup;
    if (!spent)
        return;
    if (spent->state)
        finish(spent, DPM_ERR_INTERRUPTED);
    for (int i = 0; i < spent->part_count; i++)
        release(&spent->parts[i]);
    free_letters(spent->received);
    free(spent->parts);
    free(spent->present);
    free(spent->message);
    free(spent);
    *rollup = NULL;
}
