/* The world layer: the members of the pool that compute. They step, agree by votes, plan a change
 * and make it. change.c has the states that a process goes through.
 *
 * All members hold the same plan: they alter it only in collective calls and after votes. */
#ifndef DPM_WORLD_H
#define DPM_WORLD_H

#include "data/data.h"
#include "pool/pool.h"
#include "world/calls.h"

typedef struct {
    bool is_removal;
    int value;       /* a size or an id */
    bool is_outside; /* passed on for somebody else, and answered in world->reply */
    dpm_refit refit;
    int ticket, host_bytes; /* the hosts are in the asker's world->outside_hosts */
} dpm_request;

typedef struct {
    int loop; /* counted from the last change */
    int64_t step;
} dpm_position;

/* What one member says that it is doing. */
enum { DPM_CALL_BYTES = 88 };
typedef struct {
    uint64_t occasion; /* a hash of the position and the name of the call */
    uint64_t details;  /* a hash of its arguments */
    int rank;
    dpm_position position;
    char call[DPM_CALL_BYTES];
} dpm_ballot;

/* The members are in step if the lowest and the highest ballot are equal. */
typedef struct {
    dpm_ballot lowest, highest;
    int flags;                       /* OR */
    int interval;                    /* MIN, as are the next two */
    int first_problem, first_failed; /* ranks, or INT_MAX */
    double longest;                  /* MAX */
} dpm_vote;

typedef struct {
    MPI_Datatype type;
    MPI_Op op;
    MPI_Request request;
    dpm_vote own, result;
    bool used, settled; /* whether this generation has had a vote, and dpm_settle */
    int news;           /* flags of step votes that were not acted on yet */
    _Atomic int raised; /* by this process, and not yet seen by all */
    int interval;
    bool is_attended; /* every member can answer a recall */
    double posted_at;
    bool resuming; /* the next step follows a change */
} dpm_votes;

/* A member's halo update or agreement. */
typedef struct {
    int64_t number;  /* of such calls in this generation */
    uint64_t digest; /* of a halo's key and layout; 0 for an agreement */
    unsigned key;
    int rank;     /* filled in to be sent */
    int64_t tick; /* likewise */
} dpm_call;

enum { DPM_HEARD_NEIGHBOURS = 32 }; /* beyond these, the oldest news is forgotten */

/* Shared with other threads, under the lock. Of the rest of the world they use only the pace, what
 * is atomic, and, while `listening`, the communicator, rank and size. */
typedef struct {
    pthread_mutex_t lock;
    bool listening, settling;
    bool failed;        /* this member itself */
    _Atomic int broken; /* the error that has stopped the world */
    char reason[DPM_MESSAGE_BYTES];
    dpm_requests sends;
    dpm_queue sent;                   /* their buffers */
    dpm_position left_at, other_left; /* where this rank and the previous one broke out of a loop */
    dpm_call waiting_neighbours[DPM_HEARD_NEIGHBOURS];
} dpm_watch;

/* When the votes next turn. Under the watch's lock, but for the first two. */
typedef struct {
    _Atomic int64_t tick;           /* the calls of dpm_job_step in this generation */
    _Atomic int64_t gate;           /* the first tick that needs more than counting */
    int64_t turn_tick, recall_tick; /* the second is INT64_MAX for none */
    double turned_at;
    bool is_held, is_stepping, is_closing, has_thread;
    pthread_t thread;
    pthread_cond_t wake;
    /* Rank 0's alone. */
    bool may_recall;
    int recall, unanswered;
    int64_t latest_tick;
} dpm_pace;

/* When the next checkpoint is due. The store layer keeps it, and carries it through every change.
 */
typedef struct {
    double interval_seconds; /* 0 if the clock has no say */
    double wait_seconds;
    bool is_owed; /* alike on all members */
} dpm_save_pace;

struct dpm_world {
    dpm_pool *pool;
    dpm_table *table; /* the pool's */
    dpm_state state;
    int rank, size;
    MPI_Comm inner, comm; /* for dpm's messages, and for the program's */
    MPI_Request comm_request;
    int comm_status; /* of making `comm` */

    _Atomic int loop;
    _Atomic int64_t step;
    dpm_votes votes;
    dpm_pace pace;
    dpm_watch watch;
    dpm_call call; /* the latest */

    dpm_plan plan;
    bool holds_changes, is_held; /* see forecast.c */
    double stall_seconds;        /* spent waiting for the plan's spawns */
    dpm_request *requests;
    int request_count;
    char *outside_hosts;
    dpm_request awaited_request; /* this member's, if its value is not 0 */
    struct {
        int status;
        char text[DPM_MESSAGE_BYTES]; /* empty for none */
    } reply;                          /* why the outside request was not applied */

    dpm_save_pace saves;
    double saves_paced_at; /* from when the wait counts */

    /* The latest change. */
    dpm_movers movers;
    dpm_move move;
    MPI_Comm old_inner;
    bool is_exiting;

    bool has_updated_halos; /* in this generation */
    dpm_halos halos;
};

static inline dpm_position dpm_position_of(const dpm_world *world)
{
    return (dpm_position){atomic_load_explicit(&world->loop, memory_order_relaxed),
                          atomic_load_explicit(&world->step, memory_order_relaxed)};
}

/* The half of dpm_job_step that never blocks. Returns whether dpm_finish_step is not needed. */
static inline bool dpm_count_step(dpm_world *world)
{
    dpm_pace *pace = &world->pace;
    int64_t tick = atomic_load_explicit(&pace->tick, memory_order_relaxed) + 1;
    atomic_store_explicit(&pace->tick, tick, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst); /* a hold supplies the processor's fence */
    if (tick >= atomic_load_explicit(&pace->gate, memory_order_relaxed) ||
        world->state != DPM_ACTIVE || world->watch.broken != DPM_OK || world->plan.size ||
        (world->plan.joiner_count && !world->plan.growth.size))
        return false;
    atomic_store_explicit(&world->step, dpm_position_of(world).step + 1, memory_order_relaxed);
    return true;
}

/* ---- Local ---- */

/* The world starts parked, and listens to its pool, which must outlive it. Free it also after an
 * error. */
int dpm_init_world(dpm_world *world, dpm_pool *pool);
void dpm_free_world(dpm_world *world);

/* Enter DPM_EXITED, as a newcomer that the owner has sent away. */
void dpm_dismiss_newcomer(dpm_world *world);

/* Enter DPM_PARKED after a death, and forget all that was under way. Nothing is freed, because
 * late messages could arrive on a communicator's successor. */
int dpm_abandon_world(dpm_world *world);

/* DPM_ERR_USAGE unless this process is in that state. The second asks for DPM_ACTIVE, and also
 * returns the error that has stopped the world. `world` may be NULL. */
int dpm_require_state(const dpm_world *world, dpm_state state, const char *call);
int dpm_require_member(dpm_world *world, const char *call);

/* As dpm_job_fail and dpm_job_watch. */
void dpm_report_failure(dpm_world *world, const char *reason);
int dpm_check_watch(dpm_world *world);

void dpm_watch_stop(dpm_world *world);
void dpm_stop_pace_thread(dpm_world *world);

/* Allow every size again. */
void dpm_lift_limit(dpm_world *world);

/* Keep a request for the next vote. One from outside the job lapses with the generation. */
int dpm_queue_request(dpm_world *world, dpm_request request);
void dpm_drop_outside_requests(dpm_world *world);

/* Warn of what was asked and will now not happen. */
void dpm_give_up_requests(dpm_world *world, bool ending);

/* ---- Collective over the world ---- */

/* Make the world of the table's ranks. Every process of the pool calls it. */
int dpm_open_world(dpm_world *world);

/* Replace the planned size; the second is for a growth that is confined or refits. An error leaves
 * the plan as it was. Neither checks that the members agree. */
int dpm_plan_resize(dpm_world *world, dpm_growth growth, dpm_resize_kind how, bool wait);
int dpm_plan_on_hosts(dpm_world *world, dpm_growth growth, const char *hosts, bool wait);

/* As dpm_job_change, dpm_job_commit and dpm_job_update_halo, given the state that each needs. */
int dpm_begin_change(dpm_world *world);
int dpm_commit_change(dpm_world *world);
int dpm_update_halo(dpm_world *world, const dpm_halo *halo);

#endif
