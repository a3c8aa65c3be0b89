/* Hands a caller's tasks to workers in order, and their results back. One thread uses it.
 *
 * A task is kept until its result has come. A worker runs its tasks in the order in which it got
 * them and answers each at once, so when it dies only the first can have been running. That one
 * uses up a retry, and the others just go back to the queue. */
#ifndef DPM_DISPATCHER_H
#define DPM_DISPATCHER_H

#include "farm/frames.h"

#include <stdbool.h>
#include <stddef.h>

typedef struct dpm_dispatcher dpm_dispatcher;

/* It takes over the caller's two sockets. `wakeup` is a descriptor that it only watches. */
int dpm_dispatcher_create(int tasks, int results, int wakeup, dpm_dispatcher **dispatcher);
void dpm_dispatcher_free(dpm_dispatcher *dispatcher);

/* Work for that long, or until `wakeup` is readable, the caller or a worker has gone, or a paused
 * worker has finished. */
int dpm_dispatcher_run(dpm_dispatcher *dispatcher, double seconds);

/* Take over a worker's socket, and hang up after `most_tasks` unless that is 0. The other calls
 * ignore a number that they do not know. */
int dpm_dispatcher_add(dpm_dispatcher *dispatcher, uint64_t number, int socket, size_t most_tasks);

/* A paused worker finishes what it has, and gets no more. */
void dpm_dispatcher_pause(dpm_dispatcher *dispatcher, uint64_t number, bool is_paused);

typedef struct {
    uint64_t task; /* that the worker was running, or 0 */
    bool is_repeated;
    char note[1024]; /* the start of its DPM_APPENDING's payload */
    size_t note_bytes;
} dpm_loss;

/* Hang up on a worker and forget it. */
int dpm_dispatcher_remove(dpm_dispatcher *dispatcher, uint64_t number, bool may_retry,
                          dpm_loss *loss);

typedef struct {
    uint64_t number;
    uint64_t task; /* that it is running, or 0 */
    double idle_seconds;
    bool has_gone; /* and must be removed */
} dpm_worker_facts;

typedef struct {
    size_t worker_count, waiting_count;
    bool has_caller;
} dpm_dispatcher_facts;

dpm_dispatcher_facts dpm_dispatcher_describe(const dpm_dispatcher *dispatcher);
void dpm_dispatcher_list_workers(const dpm_dispatcher *dispatcher, dpm_worker_facts *workers);

#endif
