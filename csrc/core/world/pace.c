/* When the votes next turn, and the thread that watches for a turn that is overdue.
 *
 * A member that a recall holds may keep another waiting in the program's own collective. So each
 * has a thread that answers for it, and a hold always ends. The thread calls MPI only while its own
 * member's turn is overdue, which a hold brings about.
 *
 * Steps are counted as ticks, which go on from loop to loop. */
#include "base/thread.h"
#include "base/wait.h"
#include "platform/runtime.h"
#include "world/private.h"

#include <linux/membarrier.h>
#include <math.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const double overdue_seconds = 0.05, shortest_nap_seconds = 1e-3;

/* Under the lock. Returns the seconds until it is needed again. */
static double look_for_recalls(dpm_world *world)
{
    const dpm_pace *pace = &world->pace;
    double late_seconds = dpm_seconds() - pace->turned_at - overdue_seconds;
    if (late_seconds < 0)
        return -late_seconds;
    bool is_recalling = pace->is_held || pace->recall_tick != INT64_MAX;
    if (pace->may_recall && !is_recalling && world->watch.broken == DPM_OK)
        dpm_begin_recall(world);
    dpm_read_messages(world);
    return fmin(shortest_nap_seconds + late_seconds / 2, overdue_seconds);
}

static void *run_pace_thread(void *subject)
{
    dpm_world *world = subject;
    dpm_pace *pace = &world->pace;
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
    pthread_mutex_lock(&world->watch.lock);
    while (!pace->is_closing) {
        if (pace->is_stepping && world->watch.listening && !world->watch.settling) {
            double seconds, fraction = modf(look_for_recalls(world) + dpm_seconds(), &seconds);
            struct timespec until = {(time_t)seconds, (long)(fraction * 1e9)};
            pthread_cond_timedwait(&pace->wake, &world->watch.lock, &until);
        } else {
            pthread_cond_wait(&pace->wake, &world->watch.lock);
        }
    }
    pthread_mutex_unlock(&world->watch.lock);
    return NULL;
}

bool dpm_start_pace_thread(dpm_world *world)
{
    dpm_pace *pace = &world->pace;
    if (pace->has_thread || !dpm_has_threads())
        return pace->has_thread;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&pace->wake, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pace->has_thread = dpm_start_thread(&pace->thread, run_pace_thread, world);
    return pace->has_thread;
}

void dpm_stop_pace_thread(dpm_world *world)
{
    dpm_pace *pace = &world->pace;
    if (!pace->has_thread)
        return;
    pthread_mutex_lock(&world->watch.lock);
    pace->is_closing = true;
    pthread_cond_signal(&pace->wake);
    pthread_mutex_unlock(&world->watch.lock);
    pthread_join(pace->thread, NULL);
    pthread_cond_destroy(&pace->wake);
    pace->has_thread = false;
}

void dpm_reset_pace(dpm_world *world)
{
    dpm_pace *pace = &world->pace;
    pthread_mutex_lock(&world->watch.lock);
    pace->tick = pace->turn_tick = pace->unanswered = 0;
    pace->is_stepping = pace->may_recall = false;
    dpm_end_hold(pace, INT64_MAX);
    pthread_mutex_unlock(&world->watch.lock);
}

void dpm_schedule_turn(dpm_world *world, int steps, bool may_recall)
{
    dpm_pace *pace = &world->pace;
    pthread_mutex_lock(&world->watch.lock);
    pace->turn_tick = pace->tick + steps;
    pace->turned_at = dpm_seconds();
    pace->may_recall = may_recall && world->rank == 0;
    dpm_set_gate(pace);
    if (pace->has_thread && !pace->is_stepping) {
        pace->is_stepping = true;
        pthread_cond_signal(&pace->wake);
    }
    pthread_mutex_unlock(&world->watch.lock);
}

typedef struct {
    dpm_world *world;
    dpm_turn *turn;
} passage;

static int test_gate(void *subject, bool *is_open)
{
    const passage *passing = subject;
    dpm_world *world = passing->world;
    dpm_pace *pace = &world->pace;
    pthread_mutex_lock(&world->watch.lock);
    if (pace->is_held)
        dpm_read_messages(world);
    *is_open = !pace->is_held;
    if (*is_open && pace->tick >= pace->recall_tick) {
        /* Rank 0 recalls again only after a vote that shows all to be past this step. */
        pace->may_recall = false;
        pace->recall_tick = INT64_MAX;
        *passing->turn = DPM_RECALLED_TURN;
    } else {
        *passing->turn = pace->tick >= pace->turn_tick ? DPM_TURN : DPM_NO_TURN;
    }
    pthread_mutex_unlock(&world->watch.lock);
    return DPM_OK;
}

static int check_members(void *subject)
{
    dpm_world *world = subject;
    if (dpm_has_lost(world->pool))
        return dpm_fail(DPM_ERR_LOST, "a process of the job has died");
    return dpm_check_watch(world);
}

int dpm_pass_gate(dpm_world *world, dpm_turn *turn)
{
    return dpm_wait(&(dpm_waiting){.test = test_gate,
                                   .subject = &(passage){world, turn},
                                   .patience = DPM_DOZE,
                                   .check = check_members,
                                   .guard = world});
}
