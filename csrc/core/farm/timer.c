#include "farm/timer.h"

#include "base/error.h"
#include "base/wait.h"
#include "farm/stream.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

enum { TICK_NANOSECONDS = 3000000 }; /* a task is slow if it lasts from one tick to the next */

struct dpm_timer {
    int socket;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t resumed;
    uint64_t started_count;
    double started_at;
    bool is_running, is_skipping, is_parked, is_ending;
};

/* It goes on ticking while tasks keep coming, because waking it would slow each of them down. */
static void *tick(void *subject)
{
    dpm_timer *timer = subject;
    pthread_mutex_lock(&timer->lock);
    while (!timer->is_ending) {
        uint64_t before = timer->started_count;
        pthread_mutex_unlock(&timer->lock);
        nanosleep(&(struct timespec){.tv_nsec = TICK_NANOSECONDS}, NULL);
        pthread_mutex_lock(&timer->lock);
        if (timer->started_count != before)
            continue;
        if (timer->is_running) {
            dpm_header slow = {.kind = DPM_SLOW};
            dpm_stream_send(timer->socket, &(struct iovec){&slow, sizeof slow}, 1, true);
            timer->is_skipping = true;
        }
        for (timer->is_parked = true; timer->is_parked && !timer->is_ending;)
            pthread_cond_wait(&timer->resumed, &timer->lock);
    }
    pthread_mutex_unlock(&timer->lock);
    return NULL;
}

int dpm_timer_create(int socket, dpm_timer **timer)
{
    dpm_timer *made = malloc(sizeof *made);
    if (!made)
        return dpm_no_memory();
    *made = (dpm_timer){
        .socket = socket, .lock = PTHREAD_MUTEX_INITIALIZER, .resumed = PTHREAD_COND_INITIALIZER};
    sigset_t all, before; /* a task's signals are for the thread that runs it */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int problem = pthread_create(&made->thread, NULL, tick, made);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (problem) {
        free(made);
        return dpm_fail(DPM_ERR_MEMORY, "cannot start a worker's thread");
    }
    *timer = made;
    return DPM_OK;
}

void dpm_timer_free(dpm_timer *timer)
{
    if (!timer)
        return;
    pthread_mutex_lock(&timer->lock);
    timer->is_ending = true;
    pthread_cond_signal(&timer->resumed);
    pthread_mutex_unlock(&timer->lock);
    pthread_join(timer->thread, NULL);
    free(timer);
}

bool dpm_timer_admit(dpm_timer *timer, const dpm_header *header)
{
    pthread_mutex_lock(&timer->lock);
    bool is_admitted = header->kind != DPM_TAKEN_BACK;
    if (!is_admitted) {
        timer->is_skipping = false;
    } else if (header->kind == DPM_TASK && timer->is_skipping) {
        is_admitted = false;
    } else if (header->kind == DPM_TASK) {
        timer->started_count++;
        timer->started_at = dpm_seconds();
        timer->is_running = true;
        timer->is_parked = false;
        pthread_cond_signal(&timer->resumed);
    }
    pthread_mutex_unlock(&timer->lock);
    return is_admitted;
}

uint32_t dpm_timer_stop(dpm_timer *timer)
{
    pthread_mutex_lock(&timer->lock);
    timer->is_running = false;
    pthread_mutex_unlock(&timer->lock);
    return (uint32_t)fmin((dpm_seconds() - timer->started_at) * 1e6, UINT32_MAX);
}
