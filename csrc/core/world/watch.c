/* Noticing that the world cannot go on, in a member that waits for a halo or in the program's own
 * MPI call, and so does not come to the next vote. Beside alarms and recalls, two messages reach
 * it:
 *
 *   "I broke out of the loop at step s", from the previous rank. If this one goes past step s, the
 *   members are out of step.
 *
 *   "I wait in my nth halo update", from a neighbour. If this one made another call in its place,
 *   they are out of step too. */
#include "world/private.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

int dpm_raise_alarm(dpm_world *world, int code)
{
    pthread_mutex_lock(&world->watch.lock);
    dpm_sound_alarm(world, code, dpm_error_message());
    int status = dpm_fail(world->watch.broken, "%s", world->watch.reason);
    pthread_mutex_unlock(&world->watch.lock);
    return status;
}

void dpm_report_break(dpm_world *world)
{
    dpm_watch *watch = &world->watch;
    pthread_mutex_lock(&watch->lock);
    dpm_position position = dpm_position_of(world);
    if (watch->listening && !watch->settling && watch->left_at.loop != position.loop) {
        watch->left_at = position;
        dpm_watch_send(world, (world->rank + 1) % world->size, DPM_TAG_LEFT, &position,
                       sizeof position);
    }
    pthread_mutex_unlock(&watch->lock);
}

static void report_lone_break(dpm_world *world, const char *own_part)
{
    const dpm_watch *watch = &world->watch;
    char reason[DPM_ALARM_BYTES];
    snprintf(reason, sizeof reason,
             "members are out of step: rank %d left the loop in step %" PRId64
             ", but rank %d %s. All must leave a loop at the same step",
             (world->rank + world->size - 1) % world->size, watch->other_left.step, world->rank,
             own_part);
    dpm_sound_alarm(world, DPM_ERR_USAGE, reason);
}

bool dpm_is_left_behind(dpm_world *world)
{
    const dpm_watch *watch = &world->watch;
    pthread_mutex_lock(&world->watch.lock);
    int loop = dpm_position_of(world).loop;
    bool behind = watch->listening && !watch->settling && watch->other_left.loop == loop &&
                  watch->left_at.loop != loop;
    pthread_mutex_unlock(&world->watch.lock);
    return behind;
}

void dpm_give_up_waiting(dpm_world *world)
{
    pthread_mutex_lock(&world->watch.lock);
    if (world->watch.listening && !world->watch.settling)
        report_lone_break(world, "still waits in it");
    pthread_mutex_unlock(&world->watch.lock);
}

static void report_order(dpm_world *world, const dpm_call *other, const char *own_part)
{
    char reason[DPM_ALARM_BYTES];
    snprintf(reason, sizeof reason,
             "members are out of step: rank %d waits in the halo update of array %u, but rank %d "
             "%s. All must update the same halos in the same order. Arrays count from 0 as they "
             "are declared",
             other->rank, other->key, world->rank, own_part);
    dpm_sound_alarm(world, DPM_ERR_USAGE, reason);
}

void dpm_check_halo_order(dpm_world *world)
{
    const dpm_call *own = &world->call;
    for (int i = 0; i < DPM_HEARD_NEIGHBOURS; i++) {
        const dpm_call *other = &world->watch.waiting_neighbours[i];
        if (other->number > own->number && other->tick < world->pace.tick) {
            report_order(world, other, "ended the step without it");
        } else if (other->number && other->number == own->number && other->digest != own->digest) {
            char own_part[64] = "is at another call";
            if (own->digest)
                snprintf(own_part, sizeof own_part, "updates array %u%s", own->key,
                         own->key == other->key ? " with another layout" : "");
            report_order(world, other, own_part);
        }
    }
}

static bool is_from(const dpm_call *call, int rank)
{
    return call->number && call->rank == rank;
}

/* It takes the place of that neighbour's last call, or else of the oldest. */
static void note_waiting(dpm_call *heard, const dpm_call *call)
{
    int place = 0;
    for (int i = 1; i < DPM_HEARD_NEIGHBOURS && !is_from(&heard[place], call->rank); i++)
        if (is_from(&heard[i], call->rank) || heard[i].number < heard[place].number)
            place = i;
    heard[place] = *call;
}

bool dpm_read_messages(dpm_world *world)
{
    dpm_watch *watch = &world->watch;
    bool sent = true;
    if (!watch->listening)
        return sent;
    while (dpm_watch_receive(world, DPM_TAG_LEFT, &watch->other_left, sizeof watch->other_left)) {
    }
    dpm_read_alarms(world);
    for (dpm_call call; dpm_watch_receive(world, DPM_TAG_WAITING, &call, sizeof call);)
        note_waiting(watch->waiting_neighbours, &call);
    bool is_recalling = dpm_read_recalls(world);

    dpm_position position = dpm_position_of(world);
    if (!watch->settling && position.loop == watch->other_left.loop &&
        position.step > watch->other_left.step)
        report_lone_break(world, "went on");
    if (dpm_test_requests(&watch->sends, &sent) == DPM_OK && sent)
        dpm_queue_clear(&watch->sent);
    return sent && !is_recalling;
}

int dpm_check_watch(dpm_world *world)
{
    pthread_mutex_lock(&world->watch.lock);
    dpm_read_messages(world);
    int status = world->watch.broken;
    if (status != DPM_OK)
        dpm_set_message("%s", world->watch.reason);
    pthread_mutex_unlock(&world->watch.lock);
    return status;
}

int dpm_progress_messages(dpm_world *world, bool *sending)
{
    bool finished = true;
    pthread_mutex_lock(&world->watch.lock);
    dpm_check_halo_order(world);
    *sending = !dpm_read_messages(world);
    if (world->watch.settling && world->watch.listening && world->watch.broken != DPM_OK)
        dpm_drop_strays(world->inner, NULL); /* so that abandoned halo sends complete */
    pthread_mutex_unlock(&world->watch.lock);
    DPM_TRY(dpm_test_requests(&world->halos.unfinished, &finished));
    *sending |= !finished;
    return DPM_OK;
}

void dpm_watch_start(dpm_world *world)
{
    dpm_watch *watch = &world->watch;
    pthread_mutex_lock(&watch->lock);
    memset(watch->waiting_neighbours, 0, sizeof watch->waiting_neighbours);
    watch->listening = true;
    watch->settling = false;
    watch->left_at.loop = watch->other_left.loop = -1;
    pthread_mutex_unlock(&watch->lock);
}

void dpm_watch_stop(dpm_world *world)
{
    pthread_mutex_lock(&world->watch.lock);
    if (!world->watch.settling) /* what is left unreceived could reach the next communicator */
        dpm_read_messages(world);
    world->watch.listening = false;
    pthread_mutex_unlock(&world->watch.lock);
}

int dpm_require_state(const dpm_world *world, dpm_state state, const char *call)
{
    static const char *const states[] = {"in the world", "parked", "in the middle of a change",
                                         "out of the job", "in a job that has ended"};
    if (!world)
        return dpm_fail(DPM_ERR_USAGE, "%s needs an open job", call);
    if (world->state == state)
        return DPM_OK;
    return dpm_fail(DPM_ERR_USAGE, "%s is for a process that is %s, but this one is %s", call,
                    states[state], states[world->state]);
}

int dpm_require_member(dpm_world *world, const char *call)
{
    DPM_TRY(dpm_require_state(world, DPM_ACTIVE, call));
    return world->watch.broken == DPM_OK ? DPM_OK : dpm_check_watch(world);
}
