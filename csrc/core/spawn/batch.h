/* Starting a batch of processes, up to the point where they can be admitted.
 *
 *   owner                         newcomers
 *   MPI_Comm_spawn on itself      MPI_Init
 *   greeting              ->      prepare
 *                         <-      hello: ready, or why not
 *   verdict               ->      a port to connect to, or none: exit
 *
 * All but the verdict runs in a thread, so the world can go on computing. */
#ifndef DPM_BATCH_H
#define DPM_BATCH_H

#include "base/bytes.h"
#include "base/command.h"
#include "base/wakeup.h"
#include "platform/runtime.h"
#include "protocols/clock.h"

enum { DPM_NAME_BYTES = 64, DPM_HOST_BYTES = 256 };

typedef struct {
    int id, pid;
    int rank;        /* in the world; -1 while parked */
    int site;        /* its host in the job's table */
    int launch_rank; /* in MPI_COMM_WORLD; -1 if spawned */
    bool has_served; /* has been in the world */
    bool has_closed; /* known to the owner only */
    dpm_wakeup_address wakeup;
    dpm_clock_model clock;
    char name[DPM_NAME_BYTES], host[DPM_OWN_HOST_BYTES];
} dpm_process;

/* Describe this process, as parked and spawned. */
dpm_process dpm_this_process(const dpm_wakeup *wakeup);

/* Wake `other` if it is on the host of `self`. */
void dpm_wake(const dpm_wakeup *wakeup, const dpm_process *self, const dpm_process *other);

typedef struct {
    dpm_bytes *parts;
    int count;
} dpm_greeting;

typedef struct dpm_batch dpm_batch;

/* A batch stays on one host: Open MPI can no longer spawn once a process has exited from one that
 * spans hosts. */
typedef struct {
    const char *const *command;
    int count;
    const char *host;
    int site;
    bool is_far;       /* not the owner's host */
    bool across_hosts; /* the job has several */
    bool is_shielded;  /* as in a dpm_wrapper_call */
    bool is_ahead;     /* likewise */
} dpm_spawn_plan;

/* The greeting and the wakeup must outlive the batch. */
int dpm_batch_start(const dpm_spawn_plan *plan, dpm_greeting greeting, const dpm_wakeup *wakeup,
                    dpm_batch **batch);

int dpm_batch_site(const dpm_batch *batch);

/* Whether the batch is ready, has failed or is overdue; and sleep until it is. */
bool dpm_batch_is_settled(const dpm_batch *batch);
void dpm_batch_await_settled(dpm_batch *batch);

/* Wait until all are ready. After an error they are dismissed or killed, and the
 * batch is gone. If the cause was a signal to one of them, that sets `was_killed`,
 * which may be NULL. */
int dpm_batch_wait(dpm_batch *batch, const dpm_process **newcomers, int *count, bool *was_killed);

/* Whether this process has given up on a batch whose processes died or hung. A thread
 * may still use its greeting. */
bool dpm_has_abandoned_spawn(void);

/* The same, of the batch that it waited for last. */
bool dpm_was_last_spawn_abandoned(void);

/* Send the verdict to a ready batch; an empty port dismisses it. */
int dpm_batch_tell(dpm_batch *batch, const char *port);

/* Disconnect from a batch that has had its verdict, and free it. */
void dpm_batch_free(dpm_batch *batch);

/* The newcomer's side. The caller frees the greeting's parts and their list. */
int dpm_receive_greeting(MPI_Comm parent, dpm_greeting *greeting, bool *dismissed);
int dpm_await_verdict(MPI_Comm parent, const dpm_wakeup *wakeup, const char *problem,
                      char port[DPM_PORT_BYTES]);

#endif
