#ifndef DPM_THREAD_H
#define DPM_THREAD_H

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

/* Start a thread that gets no signals, since those are for the program's. Returns whether it has.
 */
static inline bool dpm_start_thread(pthread_t *thread, void *(*run)(void *), void *subject)
{
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);
    bool has_started = pthread_create(thread, NULL, run, subject) == 0;
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    return has_started;
}

#endif
