/* Agreeing on a step without a barrier per step. The members post a vote at step s
 * and wait for it at step s + K, when it has long been complete; only there do
 * they act on it. The vote also carries the next K. Other steps are only counted.
 * A step at which one vote ends and the next is posted is a turn. */
#include "base/wait.h"
#include "platform/library.h"
#include "world/private.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>

static const double vote_seconds = 0.02;
enum { LONGEST_INTERVAL = 1024 }; /* bounds how far a member gets ahead */

static void restart_votes(dpm_world *world)
{
    world->votes.interval = 1;
    world->votes.posted_at = dpm_seconds();
    dpm_schedule_turn(world, 1, false);
}

void dpm_lift_limit(dpm_world *world)
{
    world->plan.limit = INT_MAX;
    snprintf(world->plan.limit_reason, sizeof world->plan.limit_reason,
             "MPI counts ranks in an int");
}

void dpm_begin_generation(dpm_world *world)
{
    world->loop = 0;
    world->step = -1;
    world->stall_seconds = 0;
    world->holds_changes = world->is_held = false;
    dpm_lift_limit(world);
    world->votes.used = world->votes.settled = world->votes.resuming = false;
    /* The change may have admitted the awaited processes, and then no news will come. */
    world->votes.news = world->plan.growth.size ? DPM_VOTE_NEWS : 0;
    world->votes.is_attended = false;
    world->call = (dpm_call){0};
    world->has_updated_halos = false;
    dpm_forget_halos(&world->halos);
    /* Through Open MPI's shared memory, a datatype saves one copy of three. */
    world->halos.prefers_datatypes = DPM_OPEN_MPI_MAJOR >= 5;
    for (int rank = 0; rank < world->size; rank++)
        if (dpm_member_of(world->table, rank)->site != world->pool->self.site)
            world->halos.prefers_datatypes = false;
    restart_votes(world);
    dpm_reset_pace(world);
    dpm_drop_outside_requests(world);
    dpm_watch_start(world);
}

void dpm_clear_failure(dpm_world *world)
{
    dpm_clear_plan(&world->plan, (dpm_growth){0});
    world->request_count = world->awaited_request.value = 0;
    pthread_mutex_lock(&world->watch.lock);
    world->watch.failed = false;
    world->watch.broken = DPM_OK;
    pthread_mutex_unlock(&world->watch.lock);
}

void dpm_cancel_change(dpm_world *world)
{
    dpm_clear_plan(&world->plan, (dpm_growth){0});
    world->awaited_request.value = 0;
    world->stall_seconds = 0;
    world->is_held = false;
}

bool dpm_resume(dpm_world *world, bool stopped)
{
    bool has_requests = !stopped && (world->votes.result.flags & DPM_VOTE_REQUESTS);
    if (stopped)
        dpm_clear_failure(world);
    world->votes.raised = 0;
    dpm_begin_generation(world);
    return has_requests || world->plan.growth.size || dpm_change_is_due(world->table, &world->plan);
}

void dpm_enter_loop(dpm_world *world, int64_t step)
{
    pthread_mutex_lock(&world->watch.lock);
    world->loop++;
    world->step = step - 1;
    pthread_mutex_unlock(&world->watch.lock);
}

int dpm_open_loop(dpm_world *world, const char *call, int64_t step, bool resuming, double longest)
{
    DPM_TRY(dpm_agree(world, call, 0, DPM_OK, longest));
    dpm_enter_loop(world, step);
    world->votes.resuming = resuming;
    restart_votes(world);
    return DPM_OK;
}

void dpm_raise_flags(dpm_world *world, int flags)
{
    atomic_fetch_or(&world->votes.raised, flags * DPM_VOTE_FLAG);
}

static int own_flags(dpm_world *world, int *flags)
{
    dpm_pool *pool = world->pool;
    if (dpm_has_lost(pool)) /* no message would tell of a parked one */
        return dpm_fail(DPM_ERR_LOST, "a process of the job has died");
    dpm_note_comms(pool);
    bool handled = pool->self.id == dpm_world_asker(world->table) && !dpm_is_owner(pool);
    while (handled)
        DPM_TRY(dpm_pump(pool, &handled));
    bool news = dpm_is_owner(pool) ? dpm_tend_spawns(pool) : pool->has_news;
    *flags = (news ? DPM_VOTE_NEWS : 0) | (world->request_count ? DPM_VOTE_REQUESTS : 0) |
             world->votes.raised;
    return DPM_OK;
}

/* Sets *agreed to the raised flags that the finished vote has brought. */
static int turn_votes(dpm_world *world, bool is_recalled, int *agreed)
{
    dpm_votes *votes = &world->votes;
    double now = dpm_seconds();
    double steps_in_time = votes->interval * vote_seconds / fmax(now - votes->posted_at, 1e-9);
    int next_interval =
        (int)fmax(1, fmin(steps_in_time, fmin(2 * votes->interval, LONGEST_INTERVAL)));
    DPM_TRY(dpm_finish_step_vote(world));
    int flags = votes->news % DPM_VOTE_FLAG;
    *agreed = votes->news / DPM_VOTE_FLAG;
    atomic_fetch_and(&votes->raised, ~(votes->news - flags));
    votes->news = 0;
    if (is_recalled) /* the pace that the last vote measured is past */
        votes->interval = next_interval = 1;
    votes->posted_at = now;
    int unattended = dpm_start_pace_thread(world) ? 0 : DPM_VOTE_UNATTENDED;
    dpm_schedule_turn(world, votes->interval,
                      votes->is_attended && (votes->interval > 1 || next_interval > 1));
    if (flags)
        DPM_TRY(dpm_update_plan(world, flags));
    if (dpm_change_is_due(world->table, &world->plan))
        return DPM_OK;
    DPM_TRY(own_flags(world, &flags));
    return dpm_post_step_vote(world, flags | unattended, next_interval);
}

int dpm_finish_step(dpm_world *world, int *outcome)
{
    dpm_turn turn = DPM_TURN;
    bool due = false;
    int agreed = 0;
    DPM_TRY(dpm_require_member(world, "step"));
    if (world->votes.resuming) {
        world->votes.resuming = false; /* at least one step between two changes */
    } else {
        DPM_TRY(dpm_pass_gate(world, &turn));
        if (turn != DPM_NO_TURN)
            DPM_TRY(turn_votes(world, turn == DPM_RECALLED_TURN, &agreed));
        due = dpm_change_is_due(world->table, &world->plan);
        if (!due)
            world->plan.size = 0;
        if (!due && !world->plan.growth.size)
            world->plan.joiner_count = 0;
    }
    *outcome = (turn != DPM_NO_TURN ? DPM_STEP_VOTED : 0) | (due ? DPM_STEP_DUE : 0) |
               agreed << DPM_STEP_FLAGS_SHIFT;
    if (!due)
        atomic_store_explicit(&world->step, dpm_position_of(world).step + 1, memory_order_relaxed);
    return DPM_OK;
}
