/* What a binding for another language needs beyond dpm.h. A job and its layers are opaque here. A
 * function is local unless it says otherwise. */
#ifndef DPM_BINDINGS_H
#define DPM_BINDINGS_H

#include "base/error.h"
#include "base/handles.h"
#include "base/transfer.h"
#include "base/wait.h"
#include "data/calls.h"
#include "farm/dispatcher.h"
#include "farm/stream.h"
#include "farm/timer.h"
#include "link/calls.h"
#include "link/signals.h"
#include "link/watchdog.h"
#include "platform/defaults.h"
#include "platform/memory.h"
#include "platform/pages.h"
#include "platform/runtime.h"
#include "platform/settings.h"
#include "platform/site.h"
#include "platform/workarounds.h"
#include "pool/refit_kind.h"
#include "protocols/exchange.h"
#include "protocols/exchanger.h"
#include "protocols/rollup.h"
#include "recovery/recovery.h"
#include "spawn/batch.h"
#include "store/calls.h"
#include "world/calls.h"

/* ---- job.c ---- */

/* dpm_job_create, which also refuses a job that will want more processes than it may have. */
int dpm_job_create_for(MPI_Comm comm, int size, dpm_leavers leavers, int keep_root, int64_t wanted,
                       dpm_job **job);

/* dpm_job_join in two halves, with the greeting to act on in between. A newcomer
 * with a `problem` is dismissed, with its batch. */
int dpm_job_arrive(dpm_job **job);
int dpm_job_enter(dpm_job *job, const char *problem);

/* The first half of dpm_job_close: wait for DPM_ENDED. The pool communicator then
 * holds every process, awake. */
int dpm_job_end(dpm_job *job);

/* The time of dpm_job_clock, without the cost of listing its peers. */
double dpm_job_now(dpm_job *job);

/* Put the clock of a new job forward. Every process passes the same, before any spawn. */
void dpm_job_shift_clock(dpm_job *job, double seconds);

/* ---- job_steps.c ---- */

/* A safe point in two halves. The first never blocks, and returns whether the members just go on,
 * as they do if nothing is `planned` either. The second gives what dpm_decide does, and is
 * collective. */
bool dpm_job_count_step(dpm_job *job);
int dpm_job_reach_safe_point(dpm_job *job, bool is_counted, int planned, int *actions);

/* Drain or fit hosts, and then `size` may be 0. Collective over the world. */
int dpm_job_refit(dpm_job *job, int size, dpm_refit refit, int ticket, const char *hosts);

/* Have newcomers start with SIGINT, SIGTERM and SIGUSR1 ignored. In a job that saves at those, one
 * that died of them on its way in would end the job unsaved. Call it before any spawn. */
void dpm_job_shield_newcomers(dpm_job *job);

/* Offer each size that the program asks for to `divert`, which returns whether it sees to that.
 * Unless one member `is_alone` to ask, all make the call. */
typedef bool dpm_diverter(int size, bool is_alone);
void dpm_job_divert_resizes(dpm_job *job, dpm_diverter *divert);

/* Undo every dpm_job_limit_size. */
void dpm_job_lift_limit(dpm_job *job);

/* ---- job_moves.c ---- */

/* dpm_job_move_arrays, and dpm_job_move_rows with the weights of dpm_deal. Outside a change they
 * move among the members, who must just have agreed to. *bytes_moved is that of the change so far,
 * or else of this call. */
int dpm_job_carry_arrays(dpm_job *job, const dpm_array *arrays, int count, uint64_t *bytes_moved);
int dpm_job_carry_rows(dpm_job *job, const void *rows, size_t count, size_t row_bytes,
                       const double *weights, dpm_allocator allocate, void *context);

/* ---- job_bindings.c ---- */

/* These belong to the job. */
dpm_world *dpm_job_world(dpm_job *job);
dpm_recovery *dpm_job_recovery(dpm_job *job);
dpm_guard *dpm_job_guard(dpm_job *job);
dpm_reporter *dpm_job_reporter(dpm_job *job);
dpm_watchdog *dpm_job_watchdog(dpm_job *job);

/* A copy of what a job knows at one moment. dpm/_core.pyi describes most of it. */
typedef struct {
    int process_count, host_count, awaited_size, size_limit, old_size;
    bool is_admitting, is_drained, has_joiners, has_leavers;
    double stall_seconds;
    double longest;                /* of the latest dpm_agree or dpm_open_loop */
    MPI_Comm pool, inner, transit; /* the last holds the old members, and then the joiners */
} dpm_job_facts;
dpm_job_facts dpm_job_describe(const dpm_job *job);
bool dpm_job_is_asker(const dpm_job *job);

/* A process by its rank in the pool. A host's name by its site, or NULL if it cannot be used. */
dpm_member dpm_job_process(const dpm_job *job, int pool_rank);
const char *dpm_job_host(const dpm_job *job, int site, int *slots);

/* The rank in `transit` of a member of the new world. */
int dpm_job_place_of(const dpm_job *job, int rank);

/* The program's communicator, which the caller must now free. */
MPI_Comm dpm_job_take_comm(dpm_job *job);

/* The owner adds a part to what newcomers are greeted with. It must outlive the job, and also a
 * spawn that was abandoned. A newcomer takes each part once and frees it; false follows the last.
 */
int dpm_job_add_greeting(dpm_job *job, void *data, size_t size);
bool dpm_job_take_greeting(dpm_job *job, int index, dpm_message *part);

/* What dpm_forecast has brought, until the next call into the job, or NULL. */
const char *dpm_job_take_forecast(dpm_job *job, size_t *size);

/* Whether a process of a protected job has died. And have the communicators that the program has
 * made so far revoked if one does. */
bool dpm_job_has_lost(const dpm_job *job);
void dpm_job_note_comms(dpm_job *job);

/* A death can leave Open MPI waiting for ever in such a call. Any thread may ask. */
bool dpm_job_is_making_comm(const dpm_job *job);

/* ---- job_crashes.c ---- */

/* Install or remove the handlers of fatal signals; and have them name this member. */
void dpm_report_crashes(bool is_wanted);
void dpm_job_name_in_crashes(const dpm_job *job, bool tells_others);

#endif
