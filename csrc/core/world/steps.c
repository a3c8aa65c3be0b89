/* Agreeing on a step without a barrier per step. The members post a vote at step s
 * and wait for it at step s + K, when it has long been complete; only there do
 * they act on it. The vote also carries the next K. Other steps are only counted.
 * A step at which one vote ends and the next is posted is a turn. */
#include "base/wait.h"
#include "job.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static const double vote_seconds = 0.02;
enum { LONGEST_INTERVAL = 1024 }; /* bounds how far a member gets ahead */

static void restart_votes(dpm_job *job)
{
    job->votes.interval = 1;
    job->votes.posted_at = dpm_seconds();
    dpm_schedule_turn(job, 1, false);
}

void dpm_begin_generation(dpm_job *job)
{
    job->state = DPM_ACTIVE;
    job->loop = 0;
    job->step = -1;
    job->stall_seconds = 0;
    job->plan.limit = INT_MAX;
    snprintf(job->plan.limit_reason, sizeof job->plan.limit_reason, "MPI counts ranks in an int");
    job->votes.used = job->votes.settled = job->votes.resuming = false;
    /* The change may have admitted the awaited processes, and then no news will come. */
    job->votes.news = job->plan.growth.size ? DPM_VOTE_NEWS : 0;
    job->votes.is_attended = false;
    job->call = (dpm_call){0};
    job->halos.are_used = false;
    memset(job->halos.agreed, 0, sizeof job->halos.agreed);
    restart_votes(job);
    dpm_reset_pace(job);
    dpm_drop_outside_requests(job);
    dpm_watch_start(job);
}

void dpm_clear_failure(dpm_job *job)
{
    dpm_clear_plan(job, (dpm_growth){0});
    job->request_count = job->awaited_request.value = 0;
    pthread_mutex_lock(&job->watch.lock);
    job->watch.failed = false;
    job->watch.broken = DPM_OK;
    pthread_mutex_unlock(&job->watch.lock);
}

bool dpm_resume(dpm_job *job, bool stopped)
{
    bool has_requests = !stopped && (job->votes.result.flags & DPM_VOTE_REQUESTS);
    if (stopped)
        dpm_clear_failure(job);
    job->votes.raised = 0;
    dpm_begin_generation(job);
    return has_requests || job->plan.growth.size || dpm_change_is_due(job);
}

int dpm_require_member(dpm_job *job, const char *call)
{
    DPM_TRY(dpm_require_state(job, DPM_ACTIVE, call));
    return job->watch.broken == DPM_OK ? DPM_OK : dpm_job_watch(job);
}

int dpm_open_loop(dpm_job *job, const char *call, int64_t step, bool resuming, double longest)
{
    DPM_TRY(dpm_agree(job, call, 0, DPM_OK, longest));
    pthread_mutex_lock(&job->watch.lock);
    job->loop++;
    job->step = step - 1;
    pthread_mutex_unlock(&job->watch.lock);
    job->votes.resuming = resuming;
    restart_votes(job);
    return DPM_OK;
}

static int own_flags(dpm_job *job, int *flags)
{
    if (dpm_has_lost(job)) /* no message would tell of a parked one */
        return dpm_fail(DPM_ERR_LOST, "a process of the job has died");
    dpm_note_comms(job);
    for (bool handled = job->self.id == dpm_world_asker(job) && !dpm_is_owner(job); handled;)
        DPM_TRY(dpm_pump(job, &handled));
    bool news = dpm_is_owner(job) ? dpm_tend_spawns(job) : job->has_news;
    *flags = (news ? DPM_VOTE_NEWS : 0) | (job->request_count ? DPM_VOTE_REQUESTS : 0) |
             job->votes.raised;
    return DPM_OK;
}

static int turn_votes(dpm_job *job, bool is_recalled)
{
    dpm_votes *votes = &job->votes;
    double now = dpm_seconds();
    double steps_in_time = votes->interval * vote_seconds / fmax(now - votes->posted_at, 1e-9);
    int proposed = (int)fmax(1, fmin(steps_in_time, fmin(2 * votes->interval, LONGEST_INTERVAL)));
    DPM_TRY(dpm_finish_step_vote(job));
    int flags = votes->news % DPM_VOTE_FLAG;
    votes->agreed = votes->news / DPM_VOTE_FLAG;
    atomic_fetch_and(&votes->raised, ~(votes->news - flags));
    votes->news = 0;
    if (is_recalled) /* the pace that the last vote measured is past */
        votes->interval = proposed = 1;
    votes->posted_at = now;
    int unattended = dpm_attend_steps(job) ? 0 : DPM_VOTE_UNATTENDED;
    dpm_schedule_turn(job, votes->interval,
                      votes->is_attended && (votes->interval > 1 || proposed > 1));
    if (flags)
        DPM_TRY(dpm_update_plan(job, flags));
    if (dpm_change_is_due(job))
        return DPM_OK;
    DPM_TRY(own_flags(job, &flags));
    return dpm_post_step_vote(job, flags | unattended, proposed);
}

int dpm_finish_step(dpm_job *job, int *due, bool *has_turned)
{
    dpm_turn turn = DPM_TURN;
    DPM_TRY(dpm_require_member(job, "step"));
    job->votes.agreed = 0;
    if (job->votes.resuming) {
        job->votes.resuming = false; /* at least one step between two changes */
    } else {
        DPM_TRY(dpm_pass_gate(job, &turn));
        if (turn != DPM_NO_TURN)
            DPM_TRY(turn_votes(job, turn == DPM_RECALLED_TURN));
        *due = dpm_change_is_due(job);
        if (!*due)
            job->plan.size = 0;
        if (!*due && !job->plan.growth.size)
            job->plan.joiner_count = 0;
    }
    *has_turned = turn != DPM_NO_TURN;
    if (!*due)
        atomic_store_explicit(&job->step, dpm_position_of(job).step + 1, memory_order_relaxed);
    return DPM_OK;
}

int dpm_job_step(dpm_job *job, int *due)
{
    bool has_turned;
    *due = 0;
    if (!job)
        return dpm_require_state(job, DPM_ACTIVE, "step");
    return dpm_count_step(job) ? DPM_OK : dpm_finish_step(job, due, &has_turned);
}

int dpm_job_change(dpm_job *job)
{
    DPM_TRY(dpm_require_state(job, DPM_ACTIVE, __func__));
    if (!dpm_change_is_due(job))
        return dpm_fail(DPM_ERR_USAGE, "no change is due");
    if (!job->votes.settled)
        DPM_TRY(dpm_settle(job, "a resize"));
    const dpm_plan *plan = &job->plan;
    if (plan->joiner_count) /* there is room for every process */
        memcpy(plan->leavers + plan->leaver_count, plan->joiners,
               (size_t)plan->joiner_count * sizeof(int));
    return dpm_consult(
        job, &(dpm_order){.kind = DPM_PROPOSE_CHANGE,
                          .asker = dpm_world_asker(job),
                          .size = plan->size,
                          .joiner_count = plan->joiner_count,
                          .growth = plan->growth,
                          .list = plan->leavers,
                          .list_bytes =
                              (size_t)(plan->leaver_count + plan->joiner_count) * sizeof(int)});
}
