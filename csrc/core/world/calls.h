/* The calls of the world layer that need no sight of its fields, and that bindings use too. */
#ifndef DPM_WORLD_CALLS_H
#define DPM_WORLD_CALLS_H

#include "dpm.h"

#include <stdbool.h>

typedef struct dpm_world dpm_world;

/* Check that all members make the same `call`, spelled "name(arguments)", at the same step.
 * `details` digests what the text leaves out. If one has a `problem`, all return the first such
 * member's. The vote also finds the greatest `longest`. Collective over the world. */
int dpm_agree(dpm_world *world, const char *call, uint64_t details, int problem, double longest);

/* Start the loop `call`, whose next step is `step`. Collective over the world. */
int dpm_open_loop(dpm_world *world, const char *call, int64_t step, bool resuming, double longest);

/* Go on in the loop round one that has ended, whose next step is `step`. Local, but all members
 * must call it. */
void dpm_enter_loop(dpm_world *world, int64_t step);

/* The half of dpm_job_step that may block. Its *outcome is alike on all members: these bits, and
 * above them the flags that were raised. Collective over the world. */
enum { DPM_STEP_VOTED = 1, DPM_STEP_DUE = 2, DPM_STEP_FLAGS_SHIFT = 2 };
int dpm_finish_step(dpm_world *world, int *outcome);

/* What a member can ask of all, and what a safe point has all do. */
typedef enum {
    DPM_STOP = 1, /* a cluster's command */
    DPM_SAVE = 2,
    DPM_SAVE_AND_STOP = 4,
    DPM_SNAPSHOT = 8,
    DPM_ENTER_AGAIN = 16,   /* never raised: a safe point gives it for a change or a handover */
    DPM_HAND_OVER = 32,     /* leave the function, for another launch */
    DPM_PEEK = 64,          /* a cluster's caller wants to see some data */
    DPM_INTERRUPT = 128,    /* save if possible, and end as after Ctrl-C */
    DPM_SAVE_FAILED = 256,  /* a checkpoint that was being written behind the steps */
    DPM_FORESEE = 512,      /* a scheduled resize is near */
    DPM_HAVE_MET = 1024,    /* never raised: a safe point gives it where all members have paused */
    DPM_VIEW_IS_DUE = 2048, /* nor are these, which it gives the asker alone, for its reports */
    DPM_POSITION_IS_DUE = 4096
} dpm_flag;

/* Have every member see these flags at one step soon. Local, and for any thread. */
void dpm_raise_flags(dpm_world *world, int flags);

/* Act on every request and wait for every newcomer, so that the change, if there is one, is due.
 * Collective over the world. */
int dpm_complete_plan(dpm_world *world);

/* From now until the next change, hold each resize that nobody waits for; and the size of one that
 * is held, or 0. Local, but all members must call the first at the same step. */
void dpm_hold_changes(dpm_world *world);
int dpm_held_size(const dpm_world *world);

/* Make the planned resize due: wait for its spawns, and release it if it is held. An error leaves
 * the plan as it was. Collective over the world, without a check that the members agree. */
int dpm_await_growth(dpm_world *world);

/* Give the asker's data to each process that would be a member at that size. Collective over the
 * world. */
int dpm_forecast(dpm_world *world, int size, const void *data, size_t bytes);

/* Wait until every member has stopped stepping and nothing of dpm's is in flight. Returns the
 * error that stopped the world, if any, alike on all. Collective over the world. */
int dpm_settle(dpm_world *world, const char *why);

/* Go on in the same world after dpm_settle, whatever that returned. A world that had `stopped`
 * drops its plans. Returns whether any remain. Local, but all members must call it. */
bool dpm_resume(dpm_world *world, bool stopped);

/* Drop the change that the last step returned, so that the loop can open again in the same world.
 * Local, but all members must call it. */
void dpm_cancel_change(dpm_world *world);

/* During a change, wait until the program's communicator can be used. Local. */
int dpm_finish_comm(dpm_world *world);

/* Local, and for any thread. The first says that this member has broken out of its loop. The second
 * asks whether the previous rank did so in the step that this member is still in, and the third
 * then stops the world. */
void dpm_report_break(dpm_world *world);
bool dpm_is_left_behind(dpm_world *world);
void dpm_give_up_waiting(dpm_world *world);

#endif
