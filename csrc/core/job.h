/* The state of a job, and what its files need of each other.
 *
 *   job.c      opening, closing and queries
 *   pool.c     the communicators: choosing the world, exiting
 *   admission.c  adding spawned processes to the pool
 *   orders.c   proposals to the owner and its orders to the pool
 *   owner.c    how the owner answers a proposal
 *   notices.c  changes by notice
 *   votes.c    how the members of a world agree
 *   watch.c    alarms, for members that will not come to the next vote
 *   hosts.c    the hosts that the job may use
 *   limit.c    how many processes it may have
 *   plan.c     the change that the members want
 *   refit.c    the same, where it names hosts
 *   seating.c  which processes it takes, and where
 *   requests.c what single members and outsiders ask for
 *   steps.c    the step at which they make it
 *   pace.c     bringing that step forward when steps become slow
 *   recover.c  going on after a process has died
 *   data.c     moving the data; gathering
 *   halo.c     updating halos
 */
#ifndef DPM_JOB_H
#define DPM_JOB_H

#include "base/error.h"
#include "base/hash.h"
#include "base/transfer.h"
#include "spawn/batch.h"

#include <pthread.h>
#include <stdatomic.h>

/* Tags on the pool. Open MPI's MPI_Comm_create_group sends with its caller's. */
enum { DPM_TAG_PROPOSAL = 1, DPM_TAG_ORDER, DPM_TAG_CREATE, DPM_TAG_WELCOME, DPM_TAG_ALIGN };
/* Tags on the world's private communicator. Halos take all from theirs on. */
enum {
    DPM_TAG_ALARM = 1,
    DPM_TAG_LEFT,
    DPM_TAG_RECALL,
    DPM_TAG_WAITING, /* and the next: one for each side */
    DPM_TAG_ROWS = DPM_TAG_WAITING + 2,
    DPM_TAG_REFILL, /* likewise */
    DPM_TAG_HALO = DPM_TAG_REFILL + 2
};

enum { DPM_OWNER = 0 }; /* its pool rank and its id */

/* What every process of the pool knows alike, beside the table of processes. */
typedef struct {
    dpm_leavers leavers;
    bool keep_root;
    bool launchers_can_exit, launch_spans_hosts;
    int generation, next_id, process_count, host_count;
    int cores, process_limit;
    int ticket; /* of the last outside request for hosts that was applied */
} dpm_shared;

typedef struct {
    char name[DPM_HOST_BYTES];
    int slots;         /* 0 once it is drained */
    int planned;       /* its slots after a refit */
    int is_named;      /* by a confined growth */
    int is_spent;      /* its launch processes have exited, after which a spawn there would hang */
    int first_process; /* by pool rank */
} dpm_host;

typedef enum {
    DPM_KEEP_HOSTS,
    DPM_DRAIN_HOSTS, /* members leave the hosts that have no planned slots */
    DPM_FIT_HOSTS    /* and also those that have too few */
} dpm_refit;

typedef struct {
    int size;
    bool requested, is_confined;
    dpm_refit refit;
    int ticket;
} dpm_growth;

/* The next change, alike on all members of the world. */
typedef struct {
    int size;                   /* 0 for none */
    bool exact;                 /* the size was asked for as such, not as more or fewer */
    int *leavers, leaver_count; /* ids */
    int *joiners, joiner_count;
    dpm_growth growth; /* it has a size only while it waits for processes to be spawned */
    int limit;
    char limit_reason[256];
} dpm_plan;

typedef struct {
    bool is_removal;
    int value;       /* a size or an id */
    bool is_outside; /* passed on for somebody else, and answered in job->reply */
    dpm_refit refit;
    int ticket, host_bytes; /* the hosts are in the asker's job->outside_hosts */
} dpm_request;

typedef struct {
    int loop; /* counted from the last change */
    int64_t step;
} dpm_position;

enum { DPM_CALL_BYTES = 88 };
typedef struct {
    uint64_t occasion; /* of the position and the name of the call */
    uint64_t details;  /* of its arguments */
    int rank;
    dpm_position position;
    char call[DPM_CALL_BYTES];
} dpm_ballot;

enum {
    DPM_VOTE_NEWS = 1,        /* a spawn has settled */
    DPM_VOTE_REQUESTS = 2,    /* a member has requests */
    DPM_VOTE_STAYING = 4,     /* a member is not settling */
    DPM_VOTE_SENDING = 8,     /* a member has unfinished messages */
    DPM_VOTE_UNATTENDED = 16, /* a member has no thread to answer a recall */
    DPM_VOTE_FLAG = 32        /* this bit and those above are dpm_raise_flags' */
};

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
    bool used, settled; /* in this generation */
    int news;           /* flags of step votes that were not acted on yet */
    _Atomic int raised; /* by this process, and not yet seen by all */
    int agreed;         /* the raised flags that the latest step brought */
    int interval;
    bool is_attended; /* every member can answer a recall */
    double posted_at;
    bool resuming; /* the next step follows a change */
} dpm_votes;

typedef struct dpm_text {
    struct dpm_text *next;
    char text[];
} dpm_text;

/* A member's halo update or agreement. */
typedef struct {
    int64_t number;  /* of such calls in this generation */
    uint64_t digest; /* of a halo's key and layout; 0 for an agreement */
    unsigned key;
    int rank;     /* filled in to be sent */
    int64_t tick; /* likewise */
} dpm_call;

enum { DPM_ALARM_BYTES = 504 };

/* Shared with other threads, under the lock. Of the rest of the job they use only the pace and
 * what is atomic. */
typedef struct {
    pthread_mutex_t lock;
    MPI_Comm comm; /* these three are copies, as an admission rewrites the job's */
    int rank, size;
    bool listening, settling;
    bool failed;        /* this member itself */
    _Atomic int broken; /* the error that has stopped the world */
    char reason[DPM_MESSAGE_BYTES];
    dpm_requests sends;
    dpm_text *sent;                   /* their buffers */
    dpm_position left_at, other_left; /* where this rank and the previous one broke out of a loop */
    dpm_call waiting_neighbours[2];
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

enum { DPM_HALO_SLOTS = 4096 }; /* each has two tags, and MPI guarantees them up to 32767 */
typedef struct {
    dpm_requests receives, sends;
    bool are_used;                   /* in this generation */
    uint64_t agreed[DPM_HALO_SLOTS]; /* digests of the keys and layouts of this generation, or 0 */
} dpm_halos;

/* The old and the new members during a change: old ranks first, then joiners. */
typedef struct {
    MPI_Comm comm, old_inner;
    int old_size, size;
    int *new_ranks; /* by rank of `comm`; -1 for a leaver */
    bool has_exits, exiting;
    uint64_t bytes_moved;
} dpm_transit;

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

/* What a protected job knows of the process's communicators, by Fortran handle. */
enum { DPM_HANDLES = 4096 };
typedef enum { DPM_UNKNOWN, DPM_TO_REVOKE, DPM_TO_SPARE } dpm_fate;

struct dpm_job {
    dpm_state state;
    dpm_shared shared;
    dpm_process self;
    dpm_process *processes; /* by pool rank */
    dpm_host *hosts;        /* by site */
    int pool_rank;
    int *world, size; /* pool ranks, by world rank */
    MPI_Comm pool, inner, comm, parent;
    MPI_Request comm_request;
    int comm_status; /* of making `comm` */
    dpm_wakeup wakeup;
    dpm_clock *clock;
    int clock_generation;  /* of its peers, plus one */
    dpm_greeting greeting; /* borrowed on the owner, owned on a newcomer */
    dpm_text *warnings, *warning_read;
    dpm_text *notes; /* each a size_t and that many bytes */

    int asker; /* whose proposal this process awaits the answer to, or -1 */
    int answer;
    bool more_orders, has_news;
    bool is_by_notice;    /* the program has shown that it changes the job in that way */
    int proposal_balance; /* sent less received, on this pool communicator */

    /* The owner's alone. */
    char **command;
    int reserve;
    dpm_batch *batch;
    bool news_sent;
    dpm_text *backlog; /* proposals saved from a pool that was replaced */

    _Atomic int loop;
    _Atomic int64_t step;
    dpm_plan plan;
    dpm_request *requests;
    int request_count;
    char *outside_hosts;
    dpm_request awaited_request; /* this member's, if its value is not 0 */
    struct {
        int status;
        char text[DPM_MESSAGE_BYTES]; /* empty for none */
    } reply;                          /* why the outside request was not applied */
    double stall_seconds;
    dpm_votes votes;
    int verdict; /* of the last vote, which dpm_job_close returns */
    char verdict_reason[DPM_MESSAGE_BYTES];
    dpm_pace pace;
    dpm_call call; /* the latest */
    dpm_watch watch;
    dpm_admission admission;
    dpm_transit transit;
    dpm_halos halos;

    bool is_protected, is_pool_changing;
    dpm_fate fates[DPM_HANDLES];
};

static inline bool dpm_is_owner(const dpm_job *job)
{
    return job->pool_rank == DPM_OWNER;
}

static inline dpm_position dpm_position_of(const dpm_job *job)
{
    return (dpm_position){atomic_load_explicit(&job->loop, memory_order_relaxed),
                          atomic_load_explicit(&job->step, memory_order_relaxed)};
}

/* ---- job.c ---- */

void dpm_warn(dpm_job *job, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Append a node with room for `size` bytes and return the room, or NULL. */
char *dpm_text_append(dpm_text **list, size_t size);
void dpm_free_texts(dpm_text **list);

/* DPM_ERR_USAGE unless the job is in that state. */
int dpm_require_state(const dpm_job *job, dpm_state state, const char *call);
int dpm_require_rank(const dpm_job *job, int rank);

/* dpm_job_create, which also refuses a job that will want more processes than it may have. */
int dpm_job_create_for(MPI_Comm comm, int size, dpm_leavers leavers, int keep_root, int64_t wanted,
                       dpm_job **job);

/* dpm_job_join in two halves, with the greeting to act on in between. A newcomer
 * with a `problem` is dismissed, with its batch. */
int dpm_job_arrive(dpm_job **job);
int dpm_job_enter(dpm_job *job, const char *problem);

/* The time of dpm_job_clock, without the cost of listing its peers. */
double dpm_job_now(dpm_job *job);

/* The first half of dpm_job_close: wait for DPM_ENDED. The pool communicator then
 * holds every process, awake. */
int dpm_job_end(dpm_job *job);

/* ---- pool.c ---- */

typedef enum { DPM_JOINS, DPM_PARKS, DPM_EXITS } dpm_role;
typedef struct {
    int pool_rank;
    dpm_role role;
} dpm_assignment;

int dpm_pool_rank_of(const dpm_job *job, int id); /* -1 if it is gone */

/* Build `world` from the table's ranks; and also the communicators, on its members. */
int dpm_index_world(dpm_job *job);
int dpm_open_world(dpm_job *job);

/* During a change, wait until job->comm can be used. */
int dpm_finish_world(dpm_job *job);

/* Apply the roles, leaving those concerned DPM_MOVING. Collective over the pool. */
int dpm_reassign(dpm_job *job, const dpm_assignment *roles, int count, bool by_notice);

/* ---- admission.c ---- */

/* Set the clocks of those in `pool` that have none. The caller frees *clocks. */
int dpm_align_pool(MPI_Comm pool, dpm_clock_model own, dpm_clock_model **clocks);

/* Add the owner's admission.batch to the pool as parked. Both halves are
 * collective over the pool, and no other change may come between them. */
int dpm_start_admission(dpm_job *job, bool in_background);
int dpm_finish_admission(dpm_job *job);

/* The newcomers' side of both. */
int dpm_seek_admission(dpm_job *job, const char *port);

/* ---- orders.c ---- */

typedef enum {
    DPM_PROPOSE_SPARES, /* have as many parked on each host as listed */
    DPM_PROPOSE_HOSTS,  /* lists the new table */
    DPM_PROPOSE_CHANGE, /* to `size` members; lists the ids of leavers, then of joiners */
    DPM_PROPOSE_EVICT,  /* the one listed */
    DPM_PROPOSE_CLOSE,
    DPM_NOTE, /* in either direction; lists bytes */
    DPM_ORDER_NEWS,
    DPM_ORDER_HOSTS,
    DPM_ORDER_CONNECT,
    DPM_ORDER_ADMIT,
    DPM_ORDER_CHANGE, /* lists dpm_role_run */
    DPM_ORDER_ANSWER,
    DPM_ORDER_END
} dpm_order_kind;

/* Neighbours in the pool that get one role, so that an order is short however many it moves. */
typedef struct {
    int first, count;
    dpm_role role;
} dpm_role_run;

typedef struct {
    dpm_order_kind kind;
    int asker, status, size, joiner_count;
    int wait, by_notice;
    dpm_growth growth;
    size_t list_bytes;
    const void *list; /* or the message, where status is an error */
} dpm_order;

int dpm_propose(dpm_job *job, const dpm_order *proposal);

/* Have `proposal->asker` propose, and obey orders until the answer. */
int dpm_consult(dpm_job *job, const dpm_order *proposal);

/* Serve one proposal or obey one order, if one has come. */
int dpm_pump(dpm_job *job, bool *handled);

/* Pump until `until` holds. */
int dpm_pump_until(dpm_job *job, bool (*until)(const dpm_job *), bool soon, double deadline);

/* Hand an order on, and obey it. The owner gives one in this way. */
int dpm_obey(dpm_job *job, const dpm_order *order);

/* Pass bytes from the world's asker to a parked owner, or back. They arrive in
 * job->notes, in order with the changes. */
int dpm_send_note(dpm_job *job, const void *data, size_t size);

/* Save the proposals in flight before the pool is replaced. Collective over it. */
int dpm_flush_proposals(dpm_job *job);

/* ---- owner.c ---- */

int dpm_serve(dpm_job *job, const dpm_order *proposal);

/* Whether a spawn has settled. Also keeps the reserve topped up. */
bool dpm_tend_spawns(dpm_job *job);

/* Spawn `count` processes of `command` straight into the world. */
int dpm_spawn_members(dpm_job *job, const char *const *command, int count,
                      const char *const *names);
void dpm_dismiss_batch(dpm_job *job);

/* ---- votes.c ---- */

int dpm_votes_open(dpm_votes *votes);
void dpm_votes_close(dpm_votes *votes);

/* The vote that rides along with the steps. */
int dpm_post_step_vote(dpm_job *job, int flags, int interval);
int dpm_finish_step_vote(dpm_job *job);

/* Check that all members make the same `call`, spelled "name(arguments)", at the
 * same step. `details` digests what the text leaves out. If one has a `problem`,
 * all return the first such member's. The vote is in job->votes.result. */
int dpm_agree(dpm_job *job, const char *call, uint64_t details, int problem, double longest);

/* Wait until every member has stopped stepping and nothing of dpm's is in flight.
 * Returns the error that stopped the world, if any, alike on all. */
int dpm_settle(dpm_job *job, const char *why);

/* ---- watch.c ---- */

/* These four are for a caller that holds the lock. */

/* Send a copy of the data, which dpm_settle waits for; take a message if one has come. */
enum { DPM_OTHERS = -1 };
void dpm_tell(dpm_job *job, int rank, int tag, const void *data, int size);
bool dpm_take(const dpm_job *job, int tag, void *data, int size);

/* Act on what has come. Returns whether nothing of this member's is left in flight. */
bool dpm_hear(dpm_job *job);
void dpm_sound_alarm(dpm_job *job, int code, const char *reason);

/* Stop the world with this thread's message. Returns the error that stands, which may be an
 * earlier one. */
int dpm_raise_alarm(dpm_job *job, int code);

/* This member has broken out of its loop. */
void dpm_report_break(dpm_job *job);

/* Whether the previous rank broke out in the step that this member is still in. */
bool dpm_is_left_behind(dpm_job *job);

/* Stop the world because this member, left behind, waits in vain. */
void dpm_give_up_waiting(dpm_job *job);

void dpm_watch_start(dpm_job *job);
int dpm_watch_settle(dpm_job *job, bool *sending);
void dpm_watch_stop(dpm_job *job);

/* ---- hosts.c ---- */

/* Read the owner's DPM_HOSTS and find this process's site; then, once the table of processes is
 * there, add the hosts that were not listed. The first is collective over the pool. */
int dpm_list_hosts(dpm_job *job);
int dpm_add_launch_hosts(dpm_job *job);

/* Copy the owner's table to all. */
int dpm_share_hosts(dpm_job *job, MPI_Comm pool);

/* Count a list's slots by site. DPM_ERR_SPAWN for a host that the job does not have. */
int dpm_read_slots(const dpm_job *job, const char *list, int *slots);

/* Take `planned` and `is_named` from an edited table: here, or in the whole pool, which is
 * collective over the world. */
void dpm_copy_host_plans(dpm_job *job, const dpm_host *hosts);
int dpm_publish_hosts(dpm_job *job, const dpm_host *hosts);

/* ---- limit.c ---- */

/* Work the limit out from the hosts, and check `wanted` against it. Collective over the pool. */
int dpm_set_process_limit(dpm_job *job, int64_t wanted);

/* DPM_ERR_ARGUMENT if the job may not have so many processes. */
int dpm_check_process_count(const dpm_job *job, int64_t count);

/* ---- seating.c ---- */

enum { DPM_UNMOVED, DPM_LEAVING, DPM_JOINING };
typedef struct {
    int *loads;  /* by site: the members afterwards. Freeing it frees all three. */
    int *wanted; /* by site: the joiners, parked or yet to be spawned */
    int *roles;  /* by pool rank */
    int missing; /* yet to be spawned, if positive */
} dpm_seating;

/* Seat a growth, with the plan's leavers and its first `kept` joiners. */
int dpm_seat(const dpm_job *job, const dpm_growth *growth, int kept, dpm_seating *seating);

/* Where one more process goes, given so many on each host. */
int dpm_choose_site(const dpm_job *job, const dpm_growth *growth, const int *loads);

/* On the hosts that are not drained. */
int dpm_count_parked(const dpm_job *job);

/* ---- plan.c ---- */

/* Who speaks to the owner for the world. */
int dpm_world_asker(const dpm_job *job);

int dpm_planned_size(const dpm_job *job);
int dpm_check_size(const dpm_job *job, int64_t size);
bool dpm_change_is_due(const dpm_job *job);

/* Forget the plan, but for a growth that is still `awaited`. */
void dpm_clear_plan(dpm_job *job, dpm_growth awaited);

/* DPM_ERR_ARGUMENT if that rank may not leave when `staying` would be left. */
int dpm_check_removal(const dpm_job *job, int rank, int staying);
int dpm_plan_removal(dpm_job *job, int rank);

/* Replace the planned size. An error leaves the plan as it was. These three are collective over
 * the world, but do not check that the members agree. */
typedef enum { DPM_AFRESH, DPM_BY_MORE, DPM_AGAIN } dpm_aiming;
int dpm_aim(dpm_job *job, dpm_growth growth, dpm_aiming how, bool wait);
int dpm_await_growth(dpm_job *job);
int dpm_ask_for_spares(dpm_job *job, const int *wanted, bool wait);

/* ---- refit.c ---- */

/* As dpm_aim, for a growth that is confined or refits. A refit's size may be 0. The second also
 * checks that the members agree, and waits. */
int dpm_aim_at_hosts(dpm_job *job, dpm_growth growth, const char *hosts, bool wait);
int dpm_refit_hosts(dpm_job *job, dpm_growth growth, const char *hosts);

/* ---- requests.c ---- */

/* Act on the flags of a step vote. Collective over the world. */
int dpm_update_plan(dpm_job *job, int flags);

/* Answer this member's awaited request if `growth` takes its place. */
void dpm_review_awaited_request(dpm_job *job, const dpm_growth *growth, bool ready);

/* Ask on behalf of somebody outside the job. Local to the world's asker. The request lapses with
 * the generation. */
int dpm_pass_on_request(dpm_job *job, dpm_growth growth, const char *hosts);
void dpm_drop_outside_requests(dpm_job *job);

/* Act on every request and wait for every newcomer, so that the change, if there is
 * one, is due. Collective over the world. */
int dpm_complete_plan(dpm_job *job);

/* Warn of what was asked and will now not happen. */
void dpm_give_up_requests(dpm_job *job, bool ending);

/* ---- steps.c ---- */

/* Start the loop `call`, whose next step is `step`. Collective over the world. */
int dpm_open_loop(dpm_job *job, const char *call, int64_t step, bool resuming, double longest);

/* dpm_job_step in two halves. The first never blocks, and returns whether that was all. The second
 * sets *has_turned at the same steps on all members. */
static inline bool dpm_count_step(dpm_job *job)
{
    dpm_pace *pace = &job->pace;
    int64_t tick = atomic_load_explicit(&pace->tick, memory_order_relaxed) + 1;
    atomic_store_explicit(&pace->tick, tick, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst); /* a hold supplies the processor's fence */
    if (tick >= atomic_load_explicit(&pace->gate, memory_order_relaxed) ||
        job->state != DPM_ACTIVE || job->watch.broken != DPM_OK || job->plan.size ||
        (job->plan.joiner_count && !job->plan.growth.size))
        return false;
    atomic_store_explicit(&job->step, dpm_position_of(job).step + 1, memory_order_relaxed);
    return true;
}
int dpm_finish_step(dpm_job *job, int *due, bool *has_turned);

/* Have every member see these flags in job->votes.agreed, at one step soon. Any
 * thread of any member may call it. */
static inline void dpm_raise_flags(dpm_job *job, int flags)
{
    atomic_fetch_or(&job->votes.raised, flags * DPM_VOTE_FLAG);
}

/* Forget why the world has stopped, and all plans and requests. */
void dpm_clear_failure(dpm_job *job);

/* Go on in the same world after dpm_settle, whatever that returned. A world that had
 * `stopped` drops its plans. Returns whether any remain, alike on all members. */
bool dpm_resume(dpm_job *job, bool stopped);

/* Forget the last generation's steps and votes. */
void dpm_begin_generation(dpm_job *job);

/* DPM_OK if this process is a member of a world that has not stopped. */
int dpm_require_member(dpm_job *job, const char *call);

/* ---- pace.c ---- */

/* Start the thread that answers recalls, if need be, and return whether there is one. */
bool dpm_attend_steps(dpm_job *job);
void dpm_close_pace(dpm_job *job);
void dpm_reset_pace(dpm_job *job);

/* Turn again in so many steps, or sooner if rank 0 `may_recall` and they take too long. */
void dpm_schedule_turn(dpm_job *job, int steps, bool may_recall);

/* Wait while this member is held, and say whether the votes turn at this tick. */
typedef enum { DPM_NO_TURN, DPM_TURN, DPM_RECALLED_TURN } dpm_turn;
int dpm_pass_gate(dpm_job *job, dpm_turn *turn);

/* Under the watch's lock. Returns whether rank 0 still awaits an answer. */
bool dpm_hear_recall(dpm_job *job);

/* ---- halo.c ---- */

/* Stop the world if a neighbour waits for a halo that this member has passed over. For the
 * member's own thread, under the watch's lock. */
void dpm_check_halo_order(dpm_job *job);

/* ---- recover.c ---- */

/* Look out for deaths from now on, and return whether this MPI lets the job survive them. */
bool dpm_protect(dpm_job *job);

/* Whether a process of a protected job is known to have died. */
bool dpm_has_lost(const dpm_job *job);

/* Remember the communicators made so far, to revoke them after a death. One whose
 * making the death cut short must not be: that crashes Open MPI. */
void dpm_note_comms(dpm_job *job);

/* A new communicator of the living processes of `comm`. Collective over them. */
int dpm_survivors(MPI_Comm comm, MPI_Comm *survivors);

/* Make the survivors the pool, all parked; then give each a rank, or -1. Both are
 * collective over them. After an error the job is beyond repair. */
int dpm_regroup(dpm_job *job);
int dpm_reopen(dpm_job *job, const int *ranks);

#endif
