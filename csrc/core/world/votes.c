/* Every agreement among the members is one non-blocking reduction of a dpm_vote,
 * and all of them form one sequence. So members that are in different calls, or
 * at different steps, still meet in the same reduction and see how they differ,
 * where different collectives would hang. Cost: O(log p) rounds of 300 bytes. */
#include "base/hash.h"
#include "base/wait.h"
#include "world/private.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static int compare(const dpm_ballot *a, const dpm_ballot *b)
{
    if (a->occasion != b->occasion)
        return a->occasion < b->occasion ? -1 : 1;
    return (a->details > b->details) - (a->details < b->details);
}

static void keep_extreme(dpm_ballot *kept, const dpm_ballot *other, int sign)
{
    int order = sign * compare(other, kept);
    if (order > 0 || (order == 0 && other->rank < kept->rank))
        *kept = *other;
}

static int lesser(int a, int b)
{
    return a < b ? a : b;
}

static void combine(void *in, void *inout, int *count, MPI_Datatype *type)
{
    (void)type;
    for (int i = 0; i < *count; i++) {
        dpm_vote other, vote; /* MPI's own buffers need not be aligned */
        memcpy(&other, (char *)in + (size_t)i * sizeof vote, sizeof vote);
        memcpy(&vote, (char *)inout + (size_t)i * sizeof vote, sizeof vote);
        keep_extreme(&vote.lowest, &other.lowest, -1);
        keep_extreme(&vote.highest, &other.highest, 1);
        vote.flags |= other.flags;
        vote.interval = lesser(vote.interval, other.interval);
        vote.first_problem = lesser(vote.first_problem, other.first_problem);
        vote.first_failed = lesser(vote.first_failed, other.first_failed);
        vote.longest = fmax(vote.longest, other.longest);
        memcpy((char *)inout + (size_t)i * sizeof vote, &vote, sizeof vote);
    }
}

int dpm_votes_open(dpm_votes *votes)
{
    votes->request = MPI_REQUEST_NULL;
    votes->type = MPI_DATATYPE_NULL;
    votes->op = MPI_OP_NULL;
    DPM_TRY(DPM_MPI(MPI_Type_contiguous(sizeof(dpm_vote), MPI_BYTE, &votes->type)));
    DPM_TRY(DPM_MPI(MPI_Type_commit(&votes->type)));
    return DPM_MPI(MPI_Op_create(combine, 1, &votes->op));
}

void dpm_votes_close(dpm_votes *votes)
{
    if (votes->type != MPI_DATATYPE_NULL)
        MPI_Type_free(&votes->type);
    if (votes->op != MPI_OP_NULL)
        MPI_Op_free(&votes->op);
}

static dpm_vote *prepare(dpm_world *world, const char *call, uint64_t details, int flags)
{
    dpm_vote *vote = &world->votes.own;
    dpm_ballot *ballot = &vote->lowest;
    memset(vote, 0, sizeof *vote);
    dpm_position position = dpm_position_of(world);
    ballot->position.loop = position.loop;
    ballot->position.step = position.step;
    ballot->occasion =
        dpm_hash(&ballot->position, sizeof ballot->position, dpm_hash(call, strcspn(call, "("), 1));
    ballot->details = dpm_hash(&details, sizeof details, dpm_hash(call, strlen(call), 1));
    ballot->rank = world->rank;
    memcpy(ballot->call, call, strnlen(call, DPM_CALL_BYTES - 1));
    memcpy(&vote->highest, ballot, sizeof *ballot);
    vote->flags = flags;
    vote->interval = vote->first_problem = vote->first_failed = INT_MAX;
    return vote;
}

static int post(dpm_world *world)
{
    dpm_votes *votes = &world->votes;
    votes->used = true;
    return DPM_MPI(MPI_Iallreduce(&votes->own, &votes->result, 1, votes->type, votes->op,
                                  world->inner, &votes->request));
}

/* A member that has stopped still votes, so an alarm need not end this wait. */
static int read_while_waiting(void *world)
{
    bool sending;
    return dpm_progress_messages(world, &sending);
}

static int finish(dpm_world *world)
{
    return dpm_wait(&(dpm_waiting){.test = dpm_test_request,
                                   .subject = &world->votes.request,
                                   .patience = DPM_DOZE,
                                   .check = read_while_waiting,
                                   .guard = world});
}

static void describe(const dpm_ballot *ballot, const dpm_ballot *other, char *text, size_t size)
{
    char step[48] = "", loop[32] = "";
    if (ballot->occasion != other->occasion && ballot->position.step >= 0)
        snprintf(step, sizeof step, ", having begun step %" PRId64, ballot->position.step);
    if (ballot->position.loop != other->position.loop)
        snprintf(loop, sizeof loop, ", in loop %d", ballot->position.loop);
    snprintf(text, size, "rank %d is at %s%s%s", ballot->rank, ballot->call, step, loop);
}

/* DPM_ERR_USAGE if the members are out of step, DPM_ERR_ARGUMENT if only their
 * arguments differ. */
static int check_ballots(const dpm_vote *vote)
{
    if (compare(&vote->lowest, &vote->highest) == 0)
        return DPM_OK;
    bool swapped = vote->lowest.rank > vote->highest.rank;
    const dpm_ballot *a = swapped ? &vote->highest : &vote->lowest;
    const dpm_ballot *b = swapped ? &vote->lowest : &vote->highest;
    char first[192], second[192];
    describe(a, b, first, sizeof first);
    describe(b, a, second, sizeof second);
    if (a->occasion != b->occasion)
        return dpm_fail(DPM_ERR_USAGE,
                        "members are out of step: %s, but %s. All must make the same collective "
                        "calls, and leave a loop at the same step",
                        first, second);
    if (strcmp(a->call, b->call) == 0)
        return dpm_fail(DPM_ERR_ARGUMENT,
                        "members passed different arguments: ranks %d and %d are both at %s, with "
                        "data that differ",
                        a->rank, b->rank, a->call);
    return dpm_fail(DPM_ERR_ARGUMENT, "members passed different arguments: %s, but %s", first,
                    second);
}

/* Fit a call into a ballot: its start, and if that does not reach it, the byte at `focus`. */
static void quote(dpm_ballot *ballot, const char *call, size_t focus)
{
    enum { START = 24, BEFORE = 24 };
    char *text = ballot->call;
    int length = focus < DPM_CALL_BYTES - BEFORE ? snprintf(text, DPM_CALL_BYTES, "%s", call)
                                                 : snprintf(text, DPM_CALL_BYTES, "%.*s...%s",
                                                            START, call, call + focus - BEFORE);
    if (length >= DPM_CALL_BYTES)
        memcpy(text + DPM_CALL_BYTES - sizeof "...", "...", sizeof "...");
}

/* Quote the two calls where they differ. Collective over members that are in one call. */
static int quote_difference(dpm_world *world, const char *call)
{
    dpm_ballot *ballots[2] = {&world->votes.result.lowest, &world->votes.result.highest};
    char calls[2][DPM_MESSAGE_BYTES] = {""};
    for (int i = 0; i < 2; i++) {
        snprintf(calls[i], sizeof calls[i], "%s", call);
        DPM_TRY(dpm_broadcast(calls[i], sizeof calls[i], ballots[i]->rank, world->inner));
    }
    size_t same = 0;
    while (calls[0][same] && calls[0][same] == calls[1][same])
        same++;
    for (int i = 0; i < 2; i++)
        quote(ballots[i], calls[i], calls[0][same] == calls[1][same] ? 0 : same);
    return DPM_OK;
}

/* Stop the world if the finished vote shows that it cannot go on. */
static int check_in_step(dpm_world *world)
{
    const dpm_vote *vote = &world->votes.result;
    if (vote->first_failed != INT_MAX)
        return dpm_raise_alarm(world,
                               dpm_fail(DPM_ERR_MEMBER, "rank %d failed", vote->first_failed));
    if (vote->lowest.occasion != vote->highest.occasion)
        return dpm_raise_alarm(world, check_ballots(vote));
    return DPM_OK;
}

int dpm_post_step_vote(dpm_world *world, int flags, int interval)
{
    prepare(world, "the start of a step", 0, flags | DPM_VOTE_STAYING)->interval = interval;
    return post(world);
}

int dpm_finish_step_vote(dpm_world *world)
{
    dpm_votes *votes = &world->votes;
    if (votes->request == MPI_REQUEST_NULL)
        return DPM_OK;
    DPM_TRY(finish(world));
    DPM_TRY(check_in_step(world));
    votes->news |= votes->result.flags & ~(DPM_VOTE_STAYING | DPM_VOTE_UNATTENDED);
    votes->is_attended = !(votes->result.flags & DPM_VOTE_UNATTENDED);
    votes->interval = votes->result.interval;
    return DPM_OK;
}

int dpm_agree(dpm_world *world, const char *call, uint64_t details, int problem, double longest)
{
    DPM_TRY(dpm_require_member(world, call));
    world->call = (dpm_call){.number = world->call.number + 1};
    DPM_TRY(dpm_finish_step_vote(world));
    dpm_vote *vote = prepare(world, call, details, DPM_VOTE_STAYING);
    vote->longest = longest;
    if (problem != DPM_OK)
        vote->first_problem = world->rank;
    DPM_TRY(post(world));
    DPM_TRY(finish(world));
    DPM_TRY(check_in_step(world));
    if (world->votes.result.first_problem != INT_MAX)
        return dpm_share_error_of(world->inner, world->votes.result.first_problem, problem);
    if (world->votes.result.lowest.details != world->votes.result.highest.details)
        DPM_TRY(quote_difference(world, call));
    return check_ballots(&world->votes.result);
}

static int settle_once(dpm_world *world, const char *why)
{
    bool sending = false;
    DPM_TRY(dpm_progress_messages(world, &sending));
    int flags = (sending ? DPM_VOTE_SENDING : 0) | (world->request_count ? DPM_VOTE_REQUESTS : 0);
    dpm_vote *vote = prepare(world, why, 0, flags);
    if (world->watch.failed)
        vote->first_failed = world->rank;
    else if (world->watch.broken == DPM_ERR_USAGE)
        vote->first_problem = world->rank;
    DPM_TRY(post(world));
    return finish(world);
}

int dpm_settle(dpm_world *world, const char *why)
{
    const dpm_vote *vote = &world->votes.result;
    pthread_mutex_lock(&world->watch.lock);
    world->watch.settling = true;
    pthread_mutex_unlock(&world->watch.lock);
    world->call = (dpm_call){.number = world->call.number + 1};
    int last_step = dpm_finish_step_vote(world);
    if (last_step == DPM_ERR_MPI || last_step == DPM_ERR_LOST)
        return last_step;
    do {
        DPM_TRY(settle_once(world, why));
        if (vote->flags & DPM_VOTE_STAYING)
            check_in_step(world);
    } while (vote->flags & (DPM_VOTE_STAYING | DPM_VOTE_SENDING));
    dpm_watch_stop(world);
    world->votes.settled = true;

    int reporter = vote->first_failed != INT_MAX ? vote->first_failed : vote->first_problem;
    int status = reporter == INT_MAX ? check_ballots(vote) : world->watch.broken;
    if (reporter == INT_MAX && status == DPM_OK)
        return DPM_OK;
    dpm_drop_strays(world->inner, NULL); /* halos that nobody took */
    if (reporter == INT_MAX)
        return status;
    dpm_set_message("%s", world->watch.reason);
    return dpm_share_error_of(world->inner, reporter, status);
}
