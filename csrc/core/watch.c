/* A member that waits for a halo, or in the program's own MPI call, does not come
 * to the next vote. Two messages reach it all the same:
 *
 *   an alarm, from a member that has stopped, to everyone;
 *   "I broke out of the loop at step s", to the next rank. If that one goes past
 *   step s, the members are out of step, and it raises the alarm.
 *
 * Both are synchronous sends, so that dpm_settle can tell when none is in flight. */
#include "job.h"
#include "wait.h"

#include <inttypes.h>
#include <stdio.h>

static void send_to(dpm_job *job, int rank, int tag, const void *data, int size)
{
    MPI_Request *request = dpm_requests_add(&job->watch.sends);
    if (request)
        MPI_Issend(data, size, MPI_BYTE, rank, tag, job->inner, request);
}

/* The first cause stands, except that a failure explains being out of step. */
static bool record(dpm_watch *watch, int code, const char *reason)
{
    if (watch->broken != DPM_OK && (code != DPM_ERR_MEMBER || watch->broken == DPM_ERR_MEMBER))
        return false;
    snprintf(watch->reason, sizeof watch->reason, "%s", reason);
    watch->broken = code;
    return true;
}

static void sound(dpm_job *job, int code)
{
    struct dpm_alarm *alarm = &job->watch.alarms[code == DPM_ERR_MEMBER];
    alarm->code = code;
    snprintf(alarm->text, sizeof alarm->text, "%.*s", (int)sizeof alarm->text - 1,
             job->watch.reason);
    for (int rank = 0; rank < job->size && job->watch.listening; rank++)
        if (rank != job->self.rank)
            send_to(job, rank, DPM_TAG_ALARM, alarm, sizeof *alarm);
}

int dpm_raise_alarm(dpm_job *job, int code)
{
    pthread_mutex_lock(&job->watch.lock);
    /* A member that fails has told the others itself. */
    if (record(&job->watch, code, dpm_error_message()) && code != DPM_ERR_MEMBER)
        sound(job, code);
    pthread_mutex_unlock(&job->watch.lock);
    return code;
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
    if (watch->listening && !watch->settling && job->size > 1 &&
        watch->left_at.loop != position.loop) {
        watch->left_at = position;
        send_to(job, (job->self.rank + 1) % job->size, DPM_TAG_LEFT, &watch->left_at,
                sizeof position);
    }
    pthread_mutex_unlock(&watch->lock);
}

static void report_lone_break(dpm_job *job, const char *own_part)
{
    char reason[sizeof job->watch.alarms[0].text];
    snprintf(reason, sizeof reason,
             "members are out of step: rank %d left the loop in step %" PRId64
             ", but rank %d %s. All must leave a loop at the same step",
             (job->self.rank + job->size - 1) % job->size, job->watch.other_left.step,
             job->self.rank, own_part);
    if (record(&job->watch, DPM_ERR_USAGE, reason))
        sound(job, DPM_ERR_USAGE);
}

static bool take(const dpm_job *job, int tag, void *data, int size)
{
    dpm_expected expected = {.comm = job->inner, .source = MPI_ANY_SOURCE, .tag = tag};
    bool found = false;
    return dpm_test_arrival(&expected, &found) == DPM_OK && found &&
           MPI_Recv(data, size, MPI_BYTE, expected.status.MPI_SOURCE, tag, job->inner,
                    MPI_STATUS_IGNORE) == MPI_SUCCESS;
}

/* Under the lock. Returns whether this member's own messages are all received. */
static bool hear(dpm_job *job)
{
    dpm_watch *watch = &job->watch;
    bool sent = true;
    if (!watch->listening)
        return sent;
    while (take(job, DPM_TAG_LEFT, &watch->other_left, sizeof watch->other_left)) {
    }
    for (struct dpm_alarm alarm; take(job, DPM_TAG_ALARM, &alarm, sizeof alarm);)
        record(watch, alarm.code, alarm.text);

    dpm_position position = dpm_position_of(job);
    if (!watch->settling && position.loop == watch->other_left.loop &&
        position.step > watch->other_left.step)
        report_lone_break(job, "went on");
    dpm_test_requests(&watch->sends, &sent);
    return sent;
}

int dpm_job_watch(dpm_job *job)
{
    if (!job)
        return DPM_OK;
    pthread_mutex_lock(&job->watch.lock);
    hear(job);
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
    *sending = !hear(job);
    if (job->watch.settling && job->watch.listening && job->watch.broken != DPM_OK)
        dpm_drop_strays(job->inner, NULL); /* so that abandoned halo sends complete */
    pthread_mutex_unlock(&job->watch.lock);
    DPM_TRY(dpm_test_requests(&job->halo_receives, &received));
    DPM_TRY(dpm_test_requests(&job->halo_sends, &sent));
    *sending |= !received || !sent;
    return DPM_OK;
}

void dpm_watch_start(dpm_job *job)
{
    dpm_watch *watch = &job->watch;
    pthread_mutex_lock(&watch->lock);
    watch->listening = true;
    watch->settling = false;
    watch->left_at.loop = watch->other_left.loop = -1;
    pthread_mutex_unlock(&watch->lock);
}

void dpm_watch_stop(dpm_job *job)
{
    pthread_mutex_lock(&job->watch.lock);
    job->watch.listening = false;
    pthread_mutex_unlock(&job->watch.lock);
}
