/* What the world's files need of each other. Each uses only those listed before it. A function is
 * local unless it says otherwise. */
#ifndef DPM_WORLD_PRIVATE_H
#define DPM_WORLD_PRIVATE_H

#include "world/world.h"

/* Tags on `inner`. */
enum { DPM_TAG_ALARM = 1, DPM_TAG_LEFT, DPM_TAG_RECALL, DPM_TAG_WAITING };
_Static_assert((int)DPM_TAG_WAITING < DPM_TAG_MOVE, "the data layer's tags come after these");

enum {
    DPM_VOTE_NEWS = 1,        /* a spawn has succeeded or failed */
    DPM_VOTE_REQUESTS = 2,    /* a member has requests */
    DPM_VOTE_STAYING = 4,     /* a member is not settling */
    DPM_VOTE_SENDING = 8,     /* a member has unfinished messages */
    DPM_VOTE_UNATTENDED = 16, /* a member has no thread to answer a recall */
    DPM_VOTE_FLAG = 32        /* this bit and those above are dpm_raise_flags' */
};

/* ---- alarms.c and recall.c, for a caller that holds the watch's lock ---- */

enum { DPM_OTHERS = -1, DPM_ALARM_BYTES = 504 };

/* Send a copy of the data, which dpm_settle waits for; receive a message if one has come. */
void dpm_watch_send(dpm_world *world, int rank, int tag, const void *data, int size);
bool dpm_watch_receive(const dpm_world *world, int tag, void *data, int size);

void dpm_sound_alarm(dpm_world *world, int code, const char *reason);
void dpm_read_alarms(dpm_world *world);

/* Set the gate from the next turn; the second also ends a hold, and has the votes turn at `tick`.
 */
void dpm_set_gate(dpm_pace *pace);
void dpm_end_hold(dpm_pace *pace, int64_t tick);

/* The first is for rank 0. The second returns whether rank 0 still awaits an answer. */
void dpm_begin_recall(dpm_world *world);
bool dpm_read_recalls(dpm_world *world);

/* ---- watch.c ---- */

/* Under the lock, act on what has come. Returns whether nothing of this member's is in flight. */
bool dpm_read_messages(dpm_world *world);

/* Under the lock and on the member's own thread, stop the world if a neighbour waits for a halo
 * that this member has passed over. */
void dpm_check_halo_order(dpm_world *world);

/* Do both, and test the halos' messages. Sets whether any of this member's are unfinished. */
int dpm_progress_messages(dpm_world *world, bool *sending);

/* Stop the world with this thread's message. Returns the error that stands, which may be an
 * earlier one. */
int dpm_raise_alarm(dpm_world *world, int code);
void dpm_watch_start(dpm_world *world);

/* ---- pace.c ---- */

/* Start the thread that answers recalls, if need be, and return whether there is one. */
bool dpm_start_pace_thread(dpm_world *world);
void dpm_reset_pace(dpm_world *world);

/* Turn again in so many steps, or sooner if rank 0 `may_recall` and they take too long. */
void dpm_schedule_turn(dpm_world *world, int steps, bool may_recall);

/* Wait while this member is held, and say whether the votes turn at this tick. */
typedef enum { DPM_NO_TURN, DPM_TURN, DPM_RECALLED_TURN } dpm_turn;
int dpm_pass_gate(dpm_world *world, dpm_turn *turn);

/* ---- votes.c ---- */

int dpm_votes_open(dpm_votes *votes);
void dpm_votes_close(dpm_votes *votes);

/* The vote that goes on behind the steps. Collective over the world. */
int dpm_post_step_vote(dpm_world *world, int flags, int interval);
int dpm_finish_step_vote(dpm_world *world);

/* ---- answers.c ---- */

/* Answer this member's request, with this thread's message or with the size that has won. */
void dpm_refuse_request(dpm_world *world, dpm_request request, int status);
void dpm_supersede_request(dpm_world *world, dpm_request request, int size);

/* Answer this member's awaited request if `growth` takes its place. */
void dpm_review_awaited_request(dpm_world *world, const dpm_growth *growth, bool ready);

/* ---- resize.c and requests.c. Collective over the world. ---- */

/* Have the owner provide the parked processes that are `wanted` by site. With NULL, it only takes
 * in the spawns that have ended. */
int dpm_ask_for_spares(dpm_world *world, const int *wanted, bool wait);

/* Act on the flags of a step vote. */
int dpm_update_plan(dpm_world *world, int flags);

/* ---- steps.c ---- */

/* Forget the last generation's steps and votes; or why the world has stopped, with all plans and
 * requests. */
void dpm_begin_generation(dpm_world *world);
void dpm_clear_failure(dpm_world *world);

/* ---- forecast.c ---- */

/* Whether to hold that resize, if nobody waits for it. Local. */
bool dpm_may_hold(const dpm_world *world, const dpm_growth *growth);

#endif
