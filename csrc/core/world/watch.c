/* A member that waits for a halo, or in the program's own MPI call, does not come
 * to the next vote. Two messages reach it all the same:
 *
 *   an alarm, from a member that has stopped, to everyone;
 *   "I broke out of the loop at step s", to the next rank. If that one goes past
 *   step s, the members are out of step, and it raises the alarm.
 *
 * These, recalls and the messages of members that wait for a halo are synchronous
 * sends, so that dpm_settle can tell when none is in flight. */
#include "base/wait.h"
#include "job.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    int code;
    char text[DPM_ALARM_BYTES];
} alarm_message;

/* The first cause stands, except that a failure explains being out of step. */
static bool record(dpm_watch *watch, int code, const char *reason)
{
    if (watch->broken != DPM_OK && (code != DPM_ERR_MEMBER || watch->broken == DPM_ERR_MEMBER))
        return false;
    snprintf(watch->reason, sizeof watch->reason, "%s", reason);
    watch->broken = code;
    return true;
}

void dpm_tell(dpm_job *job, int rank, int tag, const void *data, int size)
{
    dpm_watch *watch = &job->watch;
    if (!watch->listening)
        return;
    char *copy = dpm_text_append(&watch->sent, (size_t)size);
    if (copy)
        memcpy(copy, data, (size_t)size);
    int first = rank == DPM_OTHERS ? 0 : rank, end = rank == DPM_OTHERS ? watch->size : rank + 1;
    for (int peer = first; peer < end; peer++) {
        if (peer == watch->rank)
            continue;
        MPI_Request *request = copy ? dpm_requests_add(&watch->sends) : NULL;
        if (request)
            MPI_Issend(copy, size, MPI_BYTE, peer, tag, watch->comm, request);
        else
            record(watch, DPM_ERR_MEMORY, "out of memory for a message to another member");
    }
}

static void sound(dpm_job *job, int code)
{
    alarm_message alarm = {.code = code};
    memcpy(alarm.text, job->watch.reason, strnlen(job->watch.reason, sizeof alarm.text - 1));
    dpm_tell(job, DPM_OTHERS, DPM_TAG_ALARM, &alarm, sizeof alarm);
}

void dpm_sound_alarm(dpm_job *job, int code, const char *reason)
{
    /* A member that fails has told the others itself. */
    if (record(&job->watch, code, reason) && code != DPM_ERR_MEMBER)
        sound(job, code);
}

int dpm_raise_alarm(dpm_job *job, int code)
{
    pthread_mutex_lock(&job->watch.lock);
    dpm_sound_alarm(job, code, dpm_error_message());
    int status = dpm_fail(job->watch.broken, "%s", job->watch.reason);
    pthread_mutex_unlock(&job->watch.lock);
    return status;
}

int dpm_job_fail(dpm_job *job, const char *reason)
{
    DPM_TRY(dpm_require_state(job, DPM_ACTIVE, __func__));
    dpm_watch *watch = &job->watch;
    pthread_mutex_lock(&watch->lock);
    if (!watch->failed) {
        snprintf(watch->reason, sizeof watch->reason, "rank %d failed: %s", job->self.rank,
                 reason ? reason : "no reason given");
        watch->failed = job->votes.used = true;
        watch->broken = DPM_ERR_MEMBER;
        sound(job, DPM_ERR_MEMBER);
    }
    pthread_mutex_unlock(&watch->lock);
    return DPM_OK;
}

void dpm_report_break(dpm_job *job)
{
    dpm_watch *watch = &job->watch;
    pthread_mutex_lock(&watch->lock);
    dpm_position position = dpm_position_of(job);
    if (watch->listening && !watch->settling && watch->left_at.loop != position.loop) {
        watch->left_at = position;
        dpm_tell(job, (watch->rank + 1) % watch->size, DPM_TAG_LEFT, &position, sizeof position);
    }
    pthread_mutex_unlock(&watch->lock);
}

static void report_lone_break(dpm_job *job, const char *own_part)
{
    const dpm_watch *watch = &job->watch;
    char reason[DPM_ALARM_BYTES];
    snprintf(reason, sizeof reason,
             "members are out of step: rank %d left the loop in step %" PRId64
             ", but rank %d %s. All must leave a loop at the same step",
             (watch->rank + watch->size - 1) % watch->size, watch->other_left.step, watch->rank,
             own_part);
    dpm_sound_alarm(job, DPM_ERR_USAGE, reason);
}

bool dpm_take(const dpm_job *job, int tag, void *data, int size)
{
    dpm_expected expected = {.comm = job->watch.comm, .source = MPI_ANY_SOURCE, .tag = tag};
    bool found = false;
    return dpm_test_arrival(&expected, &found) == DPM_OK && found &&
           MPI_Recv(data, size, MPI_BYTE, expected.status.MPI_SOURCE, tag, expected.comm,
                    MPI_STATUS_IGNORE) == MPI_SUCCESS;
}

bool dpm_hear(dpm_job *job)
{
    dpm_watch *watch = &job->watch;
    bool sent = true;
    if (!watch->listening)
        return sent;
    while (dpm_take(job, DPM_TAG_LEFT, &watch->other_left, sizeof watch->other_left)) {
    }
    for (alarm_message alarm; dpm_take(job, DPM_TAG_ALARM, &alarm, sizeof alarm);)
        record(watch, alarm.code, alarm.text);
    for (int side = 0; side < 2; side++)
        for (dpm_call call; dpm_take(job, DPM_TAG_WAITING + side, &call, sizeof call);)
            if (call.number > watch->waiting_neighbours[side].number)
                watch->waiting_neighbours[side] = call;
    bool is_recalling = dpm_hear_recall(job);

    dpm_position position = dpm_position_of(job);
    if (!watch->settling && position.loop == watch->other_left.loop &&
        position.step > watch->other_left.step)
        report_lone_break(job, "went on");
    if (dpm_test_requests(&watch->sends, &sent) == DPM_OK && sent)
        dpm_free_texts(&watch->sent);
    return sent && !is_recalling;
}

int dpm_job_watch(dpm_job *job)
{
    if (!job)
        return DPM_OK;
    pthread_mutex_lock(&job->watch.lock);
    dpm_hear(job);
    int status = job->watch.broken;
    if (status != DPM_OK)
        dpm_set_message("%s", job->watch.reason);
    pthread_mutex_unlock(&job->watch.lock);
    return status;
}

bool dpm_is_left_behind(dpm_job *job)
{
    const dpm_watch *watch = &job->watch;
    pthread_mutex_lock(&job->watch.lock);
    int loop = dpm_position_of(job).loop;
    bool behind = watch->listening && !watch->settling && watch->other_left.loop == loop &&
                  watch->left_at.loop != loop;
    pthread_mutex_unlock(&job->watch.lock);
    return behind;
}

void dpm_give_up_waiting(dpm_job *job)
{
    pthread_mutex_lock(&job->watch.lock);
    if (job->watch.listening && !job->watch.settling)
        report_lone_break(job, "still waits in it");
    pthread_mutex_unlock(&job->watch.lock);
}

int dpm_watch_settle(dpm_job *job, bool *sending)
{
    bool received = true, sent = true;
    pthread_mutex_lock(&job->watch.lock);
    dpm_check_halo_order(job);
    *sending = !dpm_hear(job);
    if (job->watch.settling && job->watch.listening && job->watch.broken != DPM_OK)
        dpm_drop_strays(job->inner, NULL); /* so that abandoned halo sends complete */
    pthread_mutex_unlock(&job->watch.lock);
    DPM_TRY(dpm_test_requests(&job->halos.receives, &received));
    DPM_TRY(dpm_test_requests(&job->halos.sends, &sent));
    *sending |= !received || !sent;
    return DPM_OK;
}

void dpm_watch_start(dpm_job *job)
{
    dpm_watch *watch = &job->watch;
    pthread_mutex_lock(&watch->lock);
    watch->comm = job->inner;
    watch->rank = job->self.rank;
    watch->size = job->size;
    memset(watch->waiting_neighbours, 0, sizeof watch->waiting_neighbours);
    watch->listening = true;
    watch->settling = false;
    watch->left_at.loop = watch->other_left.loop = -1;
    pthread_mutex_unlock(&watch->lock);
}

void dpm_watch_stop(dpm_job *job)
{
    pthread_mutex_lock(&job->watch.lock);
    if (!job->watch.settling) /* what is left unreceived could reach the next communicator */
        dpm_hear(job);
    job->watch.listening = false;
    pthread_mutex_unlock(&job->watch.lock);
}
