/* The pool layer: every process of a job, whether it computes or is parked.
 *
 * Any process may send the owner a request; the owner alone gives orders. MPI keeps one sender's
 * messages in order, so every process sees the same changes in the same order, and keeps the same
 * table. The pool knows nothing of the layers above it but two sets of callbacks. */
#ifndef DPM_POOL_H
#define DPM_POOL_H

#include "pool/planning.h"

#include <pthread.h>
#include <stdatomic.h>

typedef enum {
    DPM_REQUEST_SPARES, /* have as many parked on each host as listed */
    DPM_REQUEST_HOSTS,  /* lists edited hosts */
    DPM_REQUEST_CHANGE, /* to `size` members; lists the ids of leavers, then of joiners */
    DPM_REQUEST_EVICT,  /* the one listed */
    DPM_REQUEST_CLOSE,
    DPM_REQUEST_FORECAST, /* lists `size` bytes, which say whom it is for, and the program's */
    DPM_NOTE,             /* in either direction; lists a frame of the link */
    DPM_ORDER_NEWS,       /* a spawn has succeeded or failed */
    DPM_ORDER_HOSTS,
    DPM_ORDER_FORECAST,
    DPM_ORDER_CONNECT,
    DPM_ORDER_ADMIT,
    DPM_ORDER_CHANGE, /* lists dpm_role_run */
    DPM_ORDER_ANSWER,
    DPM_ORDER_END
} dpm_pool_message_kind;

/* A request or an order. It borrows its list. */
typedef struct {
    dpm_pool_message_kind kind;
    int asker, status, size, joiner_count;
    int wait, by_notice;
    dpm_growth growth;
    size_t list_bytes;
    const void *list; /* or the error's message, where status is one */
} dpm_pool_message;

typedef struct {
    bool started, threaded;
    _Atomic bool connected;
    pthread_t thread;
    MPI_Comm pool, merged;
    bool across_hosts;
    dpm_clock_model clock, *clocks; /* this process's, and then everyone's */
    int status;
    char message[DPM_MESSAGE_BYTES]; /* of that status, from the thread */
    /* The owner's alone. The newcomers wait beyond the end of its table. */
    dpm_batch *batch;
    int count;
} dpm_admission;

typedef struct {
    dpm_table table;
    dpm_process self; /* a copy of its row */
    int rank;         /* in `comm` */
    MPI_Comm comm, parent;
    dpm_wakeup wakeup;
    dpm_greeting greeting; /* its data is borrowed on the owner, and owned on a newcomer */
    dpm_queue warnings, notes, forecasts;
    dpm_admission admission;
    bool is_changing;            /* processes are joining or leaving `comm` */
    _Atomic int comms_in_making; /* by any thread */
    bool is_by_notice;           /* the program has shown that it changes the job in that way */
    bool has_ended;

    dpm_queue backlog;   /* messages that were received, and not yet acted on */
    int request_balance; /* sent less received, on this `comm` */
    int asker, answer;   /* whose request this process awaits the answer to, or -1 */
    bool more_orders, has_news;

    /* The owner's alone. */
    char **command;
    int reserve;
    bool shields_newcomers;
    dpm_batch *batch;
    int killed_batches; /* in a row */
    bool news_sent;

    /* Carries out DPM_ORDER_CHANGE and DPM_ORDER_END. */
    struct {
        int (*obey)(void *context, const dpm_pool_message *order);
        void *context;
    } listener;
    /* Set only in a job that can survive a death. */
    struct {
        bool (*has_lost)(void *context);
        void (*note_comms)(void *context);
        void *context;
    } protection;
} dpm_pool;

static inline bool dpm_is_owner(const dpm_pool *pool)
{
    return pool->rank == DPM_OWNER;
}

/* Whether a process of a protected job is known to have died. */
static inline bool dpm_has_lost(const dpm_pool *pool)
{
    return pool->protection.context && pool->protection.has_lost(pool->protection.context);
}

/* Have the communicators made so far revoked after a death. One whose making the death cut short
 * must not be, because that crashes Open MPI. */
static inline void dpm_note_comms(const dpm_pool *pool)
{
    if (pool->protection.context && !dpm_has_lost(pool))
        pool->protection.note_comms(pool->protection.context);
}

/* ---- founding.c ---- */

/* Local. The second frees all that the pool holds. */
void dpm_init_pool(dpm_pool *pool);
void dpm_free_pool(dpm_pool *pool);

/* Fill the pool, as dpm_job_create_for describes. Collective over `comm`. */
int dpm_found_pool(dpm_pool *pool, MPI_Comm comm, int size, dpm_leavers leavers, int keep_root,
                   int64_t wanted);

/* A newcomer receives the greeting, and then enters. Collective over its batch. */
int dpm_arrive(dpm_pool *pool, bool *dismissed);
int dpm_enter_pool(dpm_pool *pool, const char *problem, bool *dismissed);

/* After DPM_ORDER_END. Collective over the pool. */
int dpm_disband_pool(dpm_pool *pool);

/* ---- membership.c ---- */

/* dpm_index_table, which also renews `self`. Local. */
int dpm_index_pool(dpm_pool *pool);

/* Collective over those pool ranks alone, so that the parked can sleep on. The caller frees it. */
int dpm_create_among(dpm_pool *pool, const int *pool_ranks, int count, MPI_Comm *comm);

/* Both are collective over the pool. The first copies the owner's hosts to all. The second leaves
 * each process that `exits`, by pool rank, without a communicator. */
int dpm_share_hosts(dpm_pool *pool);
int dpm_drop_exits(dpm_pool *pool, const int *exits);

/* ---- orders.c ---- */

/* Save the requests in flight before the communicator is replaced. Collective over the pool. */
int dpm_flush_requests(dpm_pool *pool);

/* ---- spawns.c. For the owner alone. ---- */

/* Whether a spawn has succeeded or failed. Also tops the reserve up. Local. */
bool dpm_tend_spawns(dpm_pool *pool);

/* Spawn straight into the world. Returns once all processes have obeyed. */
int dpm_spawn_members(dpm_pool *pool, const char *const *command, int count,
                      const char *const *names);

/* ---- pump.c ---- */

/* Local, except that the owner serves its own request at once. */
int dpm_send_request(dpm_pool *pool, const dpm_pool_message *request);

/* Have `request->asker` send it, and obey orders until the answer. Every process that needs the
 * answer calls it. */
int dpm_ask_owner(dpm_pool *pool, const dpm_pool_message *request);

/* Pass bytes from the world's asker to a parked owner, or back. They arrive in pool->notes, in
 * order with the changes. Local. */
int dpm_send_note(dpm_pool *pool, const void *data, size_t size);

/* Serve one request or obey one order, if one has come; or go on so until `until(subject)` holds.
 * An order may be collective over the pool. */
int dpm_pump(dpm_pool *pool, bool *handled);
int dpm_pump_until(dpm_pool *pool, bool (*until)(void *), void *subject, bool soon,
                   double deadline);

#endif
