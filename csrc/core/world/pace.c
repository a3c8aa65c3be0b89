/* Bringing the next turn of the votes forward when steps become slow: a recall.
 *
 * A turn is set many fast steps ahead. If rank 0 has not reached it in time:
 *
 *   rank 0                    every member
 *   hold               ->     begins no further step
 *                      <-     the last step that it has reached
 *   resume             ->     turns at the step after the latest of those, and then at each step
 *
 * No member has begun that step, so all turn there. A held member may keep another waiting in the
 * program's own collective, so each has a thread that answers for it, and a hold always ends.
 * The thread calls MPI only while its own member's turn is overdue, which a hold brings about.
 *
 * Steps are counted as ticks, which go on from loop to loop.
 * Cost: 3 (p - 1) messages for a recall, and none without one. */
#include "base/wait.h"
#include "job.h"
#include "platform/runtime.h"

#include <linux/membarrier.h>
#include <math.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const double overdue_seconds = 0.05, shortest_nap_seconds = 1e-3;

typedef struct {
    enum { HOLD, HELD, RESUME } kind;
    int recall; /* its number: an answer can outlast a world that has stopped */
    int64_t tick;
} recall_message;

static void set_gate(dpm_pace *pace)
{
    int64_t next = pace->turn_tick < pace->recall_tick ? pace->turn_tick : pace->recall_tick;
    pace->gate = pace->is_held ? 0 : next;
}

/* A step stores its tick and then reads the gate, with no fence between them. This supplies the
 * fence, so that the step either sees the closed gate or has its tick seen here. Where the kernel
 * lacks the call, a nap outlasts any store that is on its way. */
static int64_t hold(dpm_pace *pace)
{
    pace->is_held = true;
    set_gate(pace);
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) != 0)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    return pace->tick;
}

static void resume(dpm_pace *pace, int64_t tick)
{
    pace->is_held = false;
    pace->recall_tick = tick;
    set_gate(pace);
}

static void count_held(dpm_job *job, int64_t tick)
{
    dpm_pace *pace = &job->pace;
    pace->latest_tick = tick > pace->latest_tick ? tick : pace->latest_tick;
    if (--pace->unanswered > 0)
        return;
    recall_message message = {RESUME, pace->recall, pace->latest_tick + 1};
    dpm_tell(job, DPM_OTHERS, DPM_TAG_RECALL, &message, sizeof message);
    resume(pace, message.tick);
}

static void begin_recall(dpm_job *job)
{
    dpm_pace *pace = &job->pace;
    pace->may_recall = false;
    pace->unanswered = job->watch.size;
    pace->latest_tick = 0;
    recall_message message = {HOLD, ++pace->recall, 0};
    dpm_tell(job, DPM_OTHERS, DPM_TAG_RECALL, &message, sizeof message);
    count_held(job, hold(pace));
}

bool dpm_hear_recall(dpm_job *job)
{
    dpm_pace *pace = &job->pace;
    for (recall_message message; dpm_take(job, DPM_TAG_RECALL, &message, sizeof message);) {
        if (job->watch.broken != DPM_OK)
            continue;
        if (message.kind == HOLD) {
            recall_message answer = {HELD, message.recall, hold(pace)};
            dpm_tell(job, 0, DPM_TAG_RECALL, &answer, sizeof answer);
        } else if (message.kind == RESUME) {
            resume(pace, message.tick);
        } else if (message.recall == pace->recall && pace->unanswered > 0) {
            count_held(job, message.tick);
        }
    }
    return pace->unanswered > 0 && job->watch.broken == DPM_OK;
}

/* Under the lock. Returns the seconds until the next look. */
static double look(dpm_job *job)
{
    const dpm_pace *pace = &job->pace;
    double late_seconds = dpm_seconds() - pace->turned_at - overdue_seconds;
    if (late_seconds < 0)
        return -late_seconds;
    bool is_recalling = pace->is_held || pace->recall_tick != INT64_MAX;
    if (pace->may_recall && !is_recalling && job->watch.broken == DPM_OK)
        begin_recall(job);
    dpm_hear(job);
    return fmin(shortest_nap_seconds + late_seconds / 2, overdue_seconds);
}

static void *attend(void *subject)
{
    dpm_job *job = subject;
    dpm_pace *pace = &job->pace;
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
    pthread_mutex_lock(&job->watch.lock);
    while (!pace->is_closing) {
        if (pace->is_stepping && job->watch.listening && !job->watch.settling) {
            double seconds, fraction = modf(look(job) + dpm_seconds(), &seconds);
            struct timespec until = {(time_t)seconds, (long)(fraction * 1e9)};
            pthread_cond_timedwait(&pace->wake, &job->watch.lock, &until);
        } else {
            pthread_cond_wait(&pace->wake, &job->watch.lock);
        }
    }
    pthread_mutex_unlock(&job->watch.lock);
    return NULL;
}

bool dpm_attend_steps(dpm_job *job)
{
    dpm_pace *pace = &job->pace;
    if (pace->has_thread || !dpm_has_threads())
        return pace->has_thread;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&pace->wake, &monotonic);
    pthread_condattr_destroy(&monotonic);
    sigset_t all, earlier; /* signals are for the program's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);
    pace->has_thread = pthread_create(&pace->thread, NULL, attend, job) == 0;
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    return pace->has_thread;
}

void dpm_close_pace(dpm_job *job)
{
    dpm_pace *pace = &job->pace;
    if (!pace->has_thread)
        return;
    pthread_mutex_lock(&job->watch.lock);
    pace->is_closing = true;
    pthread_cond_signal(&pace->wake);
    pthread_mutex_unlock(&job->watch.lock);
    pthread_join(pace->thread, NULL);
    pthread_cond_destroy(&pace->wake);
    pace->has_thread = false;
}

void dpm_reset_pace(dpm_job *job)
{
    dpm_pace *pace = &job->pace;
    pthread_mutex_lock(&job->watch.lock);
    pace->tick = pace->turn_tick = pace->unanswered = 0;
    pace->is_stepping = pace->may_recall = false;
    resume(pace, INT64_MAX);
    pthread_mutex_unlock(&job->watch.lock);
}

void dpm_schedule_turn(dpm_job *job, int steps, bool may_recall)
{
    dpm_pace *pace = &job->pace;
    pthread_mutex_lock(&job->watch.lock);
    pace->turn_tick = pace->tick + steps;
    pace->turned_at = dpm_seconds();
    pace->may_recall = may_recall && job->watch.rank == 0;
    set_gate(pace);
    if (pace->has_thread && !pace->is_stepping) {
        pace->is_stepping = true;
        pthread_cond_signal(&pace->wake);
    }
    pthread_mutex_unlock(&job->watch.lock);
}

typedef struct {
    dpm_job *job;
    dpm_turn *turn;
} passage;

static int test_gate(void *subject, bool *is_open)
{
    const passage *passing = subject;
    dpm_job *job = passing->job;
    dpm_pace *pace = &job->pace;
    pthread_mutex_lock(&job->watch.lock);
    if (pace->is_held)
        dpm_hear(job);
    *is_open = !pace->is_held;
    if (*is_open && pace->tick >= pace->recall_tick) {
        /* Rank 0 recalls again only after a vote that shows all to be past this step. */
        pace->may_recall = false;
        pace->recall_tick = INT64_MAX;
        *passing->turn = DPM_RECALLED_TURN;
    } else {
        *passing->turn = pace->tick >= pace->turn_tick ? DPM_TURN : DPM_NO_TURN;
    }
    pthread_mutex_unlock(&job->watch.lock);
    return DPM_OK;
}

static int check_members(void *job)
{
    if (dpm_has_lost(job))
        return dpm_fail(DPM_ERR_LOST, "a process of the job has died");
    return dpm_job_watch(job);
}

int dpm_pass_gate(dpm_job *job, dpm_turn *turn)
{
    return dpm_wait(&(dpm_waiting){.test = test_gate,
                                   .subject = &(passage){job, turn},
                                   .patience = DPM_DOZE,
                                   .check = check_members,
                                   .guard = job});
}
