/* Discovery: each rank knows whom it sends notices to, but not who sends to it.
 *
 * NBX (Hoefler, Siebert and Lumsdaine, 2010): O(log p) rounds, and memory for the
 * rank's own notices. Dense: O(log p) rounds and 8p bytes, or, among a few ranks,
 * one round of p - 1 messages.
 *
 * A fast rank may start the next exchange while a slow one still probes in this
 * one. It cannot get two ahead, so alternating between two tags keeps them apart. */
#include "base/error.h"
#include "base/wait.h"
#include "protocols/exchange.h"

#include <stdlib.h>

enum { FEW_RANKS = 8 };
/* Notices are whole multiples of 8 bytes. Among a few ranks, these sizes stand in their place. */
enum { HAS_NOTHING, HAS_PROBLEM, IS_LONG };
static const int64_t failure_mark = (int64_t)1 << 32; /* above any count of notices */

typedef struct {
    dpm_exchange_state *state;
    int tag;
    int64_t missing;       /* dense: notices still to come */
    MPI_Request reduction; /* NBX: the barrier, which also carries `failed` */
    bool reducing;
    int failed;
} discovery;

static int list_notice(dpm_exchange_state *state, dpm_notice notice)
{
    dpm_notice *entry = dpm_arena_add(&state->incoming, sizeof notice);
    if (!entry)
        return dpm_no_memory();
    *entry = notice;
    return DPM_OK;
}

static int take_notice(discovery *progress, bool *found)
{
    dpm_exchange_state *state = progress->state;
    MPI_Message message;
    MPI_Status envelope;
    int flag = 0, size = 0;
    DPM_TRY(DPM_MPI(MPI_Improbe(MPI_ANY_SOURCE, progress->tag, state->private_comm->comm, &flag,
                                &message, &envelope)));
    *found = flag;
    if (!flag)
        return DPM_OK;
    MPI_Get_count(&envelope, MPI_BYTE, &size);
    dpm_notice notice = {envelope.MPI_SOURCE, state->received.size, (size_t)size};
    void *room = dpm_arena_add(&state->received, notice.size);
    if (!room)
        return dpm_no_memory();
    DPM_TRY(DPM_MPI(MPI_Mrecv(room, size, MPI_BYTE, &message, MPI_STATUS_IGNORE)));
    return list_notice(state, notice);
}

static int send_notice(discovery *progress, dpm_notice notice, bool synchronous)
{
    dpm_exchange_state *state = progress->state;
    const char *data = notice.size > IS_LONG ? state->sent.data + notice.offset : "  ";
    MPI_Request *request = dpm_requests_add(&state->requests);
    if (!request)
        return dpm_no_memory();
    if (synchronous)
        return DPM_MPI(MPI_Issend(data, (int)notice.size, MPI_BYTE, notice.rank, progress->tag,
                                  state->private_comm->comm, request));
    return DPM_MPI(MPI_Isend(data, (int)notice.size, MPI_BYTE, notice.rank, progress->tag,
                             state->private_comm->comm, request));
}

static int send_notices(discovery *progress, bool synchronous)
{
    const dpm_notice *notices = (void *)progress->state->outgoing.data;
    for (size_t i = 0; i < progress->state->outgoing.size / sizeof *notices; i++)
        DPM_TRY(send_notice(progress, notices[i], synchronous));
    return DPM_OK;
}

static int await(int (*test)(void *, bool *), void *subject)
{
    return dpm_wait(&(dpm_waiting){.test = test, .subject = subject, .interruptible = true});
}

/* The reductions of an interrupted discovery go on, so their buffers stay. */
static discovery *begin(dpm_exchange_state *state, size_t extra_bytes)
{
    discovery *progress = calloc(1, sizeof *progress + extra_bytes);
    if (progress) {
        progress->state = state;
        progress->tag = DPM_TAG_NOTICE + (int)(state->round % 2);
    }
    return progress;
}

static int end(discovery *progress, int status)
{
    if (status != DPM_ERR_INTERRUPTED)
        free(progress);
    return status; // NOLINT(clang-analyzer-unix.Malloc)
}

static int test_counted(void *subject, bool *done)
{
    discovery *progress = subject;
    for (bool found = true; found && progress->missing > 0; progress->missing -= found)
        DPM_TRY(take_notice(progress, &found));
    return progress->missing > 0 ? DPM_OK : dpm_test_requests(&progress->state->requests, done);
}

/* ---- Among a few ranks ---- */

/* Each peer's notice is received straight into a slot. A longer one follows its mark. */
typedef struct {
    int count, finished;
    MPI_Request receives[FEW_RANKS];
    MPI_Status envelopes[FEW_RANKS];
} slots;

static int test_slots(void *subject, bool *done)
{
    slots *all = subject;
    for (int flag = 0; all->finished < all->count; all->finished++) {
        DPM_TRY(DPM_MPI(
            MPI_Test(&all->receives[all->finished], &flag, &all->envelopes[all->finished])));
        if (!flag)
            return DPM_OK;
    }
    *done = true;
    return DPM_OK;
}

static int send_to_each(discovery *progress)
{
    dpm_exchange_state *state = progress->state;
    const dpm_notice *notices = (void *)state->outgoing.data;
    size_t next = 0, count = state->outgoing.size / sizeof *notices;
    for (int peer = 0; peer < state->private_comm->size; peer++) {
        dpm_notice notice = {peer, 0, state->failed ? HAS_PROBLEM : HAS_NOTHING};
        if (next < count && notices[next].rank == peer)
            notice = notices[next++];
        if (notice.size > DPM_EAGER_BYTES)
            DPM_TRY(send_notice(progress, (dpm_notice){peer, 0, IS_LONG}, false));
        if (peer != state->private_comm->rank)
            DPM_TRY(send_notice(progress, notice, false));
    }
    return DPM_OK;
}

static int tell_everyone(dpm_exchange_state *state)
{
    const dpm_private_comm *private_comm = state->private_comm;
    discovery progress = {.state = state, .tag = DPM_TAG_NOTICE + (int)(state->round % 2)};
    slots all;
    all.count = all.finished = 0;
    char *room = dpm_arena_add(&state->received, (size_t)private_comm->size * DPM_EAGER_BYTES);
    if (!room)
        return dpm_no_memory();
    DPM_TRY(send_to_each(&progress)); /* first, so that they travel while the receives are posted */
    for (int peer = 0; peer < private_comm->size; peer++)
        if (peer != private_comm->rank)
            DPM_TRY(DPM_MPI(MPI_Irecv(room + (size_t)peer * DPM_EAGER_BYTES, DPM_EAGER_BYTES,
                                      MPI_BYTE, peer, progress.tag, private_comm->comm,
                                      &all.receives[all.count++])));
    DPM_TRY(await(test_slots, &all));
    for (int i = 0, size = 0; i < all.count; i++) {
        int peer = all.envelopes[i].MPI_SOURCE;
        MPI_Get_count(&all.envelopes[i], MPI_BYTE, &size);
        state->failed |= size == HAS_PROBLEM;
        progress.missing += size == IS_LONG;
        if (size > IS_LONG)
            DPM_TRY(list_notice(state,
                                (dpm_notice){peer, (size_t)peer * DPM_EAGER_BYTES, (size_t)size}));
    }
    return await(test_counted, &progress);
}

/* ---- Among many ---- */

static int count_then_receive(discovery *progress, int64_t *counts)
{
    dpm_exchange_state *state = progress->state;
    const dpm_notice *notices = (void *)state->outgoing.data;
    for (int peer = 0; peer < state->private_comm->size && state->failed; peer++)
        counts[peer] = failure_mark;
    for (size_t i = 0; i < state->outgoing.size / sizeof *notices; i++)
        counts[notices[i].rank]++;
    DPM_TRY(send_notices(progress, false));
    DPM_TRY(DPM_MPI(MPI_Ireduce_scatter_block(counts, &progress->missing, 1, MPI_INT64_T, MPI_SUM,
                                              state->private_comm->comm, &progress->reduction)));
    DPM_TRY(await(dpm_test_request, &progress->reduction));
    state->failed = progress->missing >= failure_mark;
    progress->missing %= failure_mark;
    return await(test_counted, progress);
}

int dpm_discover_dense(dpm_exchange_state *state)
{
    if (state->private_comm->size <= FEW_RANKS)
        return tell_everyone(state);
    discovery *progress = begin(state, (size_t)state->private_comm->size * sizeof(int64_t));
    if (!progress)
        return dpm_no_memory();
    return end(progress, count_then_receive(progress, (int64_t *)(progress + 1)));
}

static int test_nbx(void *subject, bool *done)
{
    discovery *progress = subject;
    for (bool found = true; found;)
        DPM_TRY(take_notice(progress, &found));
    if (progress->reducing)
        return dpm_test_request(&progress->reduction, done);
    DPM_TRY(dpm_test_requests(&progress->state->requests, &progress->reducing));
    if (!progress->reducing)
        return DPM_OK;
    return DPM_MPI(MPI_Iallreduce(MPI_IN_PLACE, &progress->failed, 1, MPI_INT, MPI_MAX,
                                  progress->state->private_comm->comm, &progress->reduction));
}

int dpm_discover_nbx(dpm_exchange_state *state)
{
    discovery *progress = begin(state, 0);
    if (!progress)
        return dpm_no_memory();
    progress->failed = state->failed;
    int status = send_notices(progress, true);
    if (status == DPM_OK)
        status = await(test_nbx, progress);
    state->failed = progress->failed;
    return end(progress, status);
}
