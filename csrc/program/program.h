/* The binding for compiled programs: dpm_start, dpm_enter, dpm_keep and dpm_step. It is to them
 * what dpm/ is to a script. Each file uses only those listed before it, and a function is local
 * unless it says otherwise. */
#ifndef DPM_PROGRAM_H
#define DPM_PROGRAM_H

#include "base/json.h"
#include "bindings.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DPM_FAILED_STATUS = 1, DPM_STOPPED_STATUS = 75, DPM_INTERRUPTED_STATUS = 130 };

/* Prints nanoseconds as seconds. With no decimal point, the program's locale cannot spoil JSON. */
#define DPM_SECONDS "%.0fe-9"

/* What `dpm run` has asked for. Without it, all is zero. */
typedef struct {
    const char *variable;  /* as the environment had it */
    yyjson_val *connector; /* a command */
    yyjson_val *schedule;  /* pairs of a step and a size, in order */
    const char *name, *program_name, *key, *checkpoint;
    const char *trace; /* the file for `dpm check` */
    int64_t checkpoint_every, stop_step;
    int reserve, room;
    bool accepts_changes, has_policy, has_labels, has_tcp, has_folder;
    bool is_successor, is_relaunch, may_queue, recovers;
} dpm_options;

typedef struct {
    int64_t step;
    int old_size, new_size;
    double pause_seconds, time;
    uint64_t bytes_moved;
} dpm_change;

typedef enum {
    DPM_IN_MEMORY,
    DPM_FROM_CHECKPOINT,
    DPM_FROM_SNAPSHOT,
    DPM_FROM_LAUNCH
} dpm_data_source;

/* What all members know alike of the loop. It travels with the data. */
enum { DPM_RECENT_CHANGES = 32 };
typedef struct {
    int64_t step;           /* the next */
    size_t scheduled;       /* the next entry of the schedule */
    dpm_data_source source; /* of the next entry's data */
    bool has_data;          /* or the set-up's values stand */
    dpm_change pending;     /* whose pause is not over, unless its old size is 0 */
    int64_t change_count;
    dpm_change changes[DPM_RECENT_CHANGES]; /* a ring */
} dpm_run;

typedef enum {
    DPM_UNSTARTED,
    DPM_BETWEEN_ENTRIES,
    DPM_SETTING_UP, /* until an entry's first dpm_step */
    DPM_STEPPING,
    DPM_CLEANING_UP, /* once dpm_step has returned 0 */
    DPM_OVER,        /* once dpm_enter has */
    DPM_FINISHED
} dpm_phase;

/* Why the loop of an entry has ended. */
typedef enum { DPM_BY_ITSELF, DPM_FOR_RESIZE, DPM_FOR_HANDOVER, DPM_FOR_STOP } dpm_ending;

typedef struct {
    dpm_job *job;
    dpm_world *world;
    dpm_options options;
    dpm_run run;
    dpm_bytes lineage; /* of the checkpoints, from malloc */
    dpm_phase phase;
    dpm_ending ending;
    int64_t steps; /* as given to dpm_step */

    int error;         /* this entry's first */
    int arrival_error; /* with which the next entry begins */
    bool is_own_error; /* and not just the news of another member's */
    char error_text[DPM_MESSAGE_BYTES];

    bool is_computing;  /* from dpm_enter until the next */
    bool has_been_done; /* dpm_done has said so */
    bool has_wished;    /* the program has asked for a size in this entry */
    int deferred_size;  /* to ask for at the first step */

    bool is_fortran, is_newcomer, is_protected;
    bool has_the_job;      /* or this is a successor before its verdict */
    bool has_completed;    /* it was a member when the loop ended by itself */
    bool has_reported_end; /* so `dpm run` knows the exit status */
    int exit_status;
    void (*leave_quietly)(void); /* finishes, and exits */
} dpm_program_state;

/* ---- state.c ---- */

extern dpm_program_state dpm_program;
/* Whether this is the main thread, and it has come back from dpm_start, dpm_enter or dpm_step with
 * an entry still to come or under way. */
extern _Thread_local bool dpm_is_in_programs_code;

static inline dpm_bytes dpm_bytes_of(const char *text)
{
    return (dpm_bytes){(void *)text, strlen(text)};
}

static inline bool dpm_is_first_member(void)
{
    return dpm_job_rank(dpm_program.job) == 0;
}

/* Whether a death is behind that error, and the job may be repaired. */
bool dpm_is_loss(int status);
/* Whether news of a death has come, or comes within a moment. */
bool dpm_await_loss(void);
/* Keep an entry's first error, and tell the other members. Returns the one that is kept. */
int dpm_note_error(int status);
/* Refuse a call of the program's, in any phase. The second is for one that the phase rules out. */
int dpm_refuse_call(const char *reason);
int dpm_refuse_out_of_place(const char *call);
/* The checks of dpm_inspect that the job's own options make sure to matter. */
enum { DPM_CHECK_FILES = 1, DPM_CHECK_COMM_WORLD = 2 };
int dpm_find_sure_checks(void);
/* The step of the schedule's next resize, or INT64_MAX. */
int64_t dpm_scheduled_step(void);
/* A pause begins, of which the next entry's first step is the end. */
void dpm_begin_pause(int old_size, double time);
/* The changes that the run still knows: the number of the first, and one by its number. */
int64_t dpm_first_recent_change(void);
dpm_change *dpm_recent_change(int64_t number);

/* ---- options.c ---- */

int dpm_read_options(dpm_options *options);

/* ---- identity.c ---- */

/* Checksums of the executable and of its arguments. The last stands for all further ones. */
enum { DPM_COMPARED_ARGUMENTS = 32 };
typedef struct {
    uint32_t code, argument_count, arguments[DPM_COMPARED_ARGUMENTS];
} dpm_identity;

/* The executable's path, and then its arguments, as they were at the first call. */
int dpm_own_command(const char *const **command);
int dpm_own_identity(dpm_identity *identity);
/* DPM_ERR_USAGE says how this process differs. */
int dpm_compare_identity(const dpm_identity *other);

/* ---- supervisor.c ---- */

/* This process's link, which the first call opens. NULL without `dpm run`, or with a message. */
dpm_link *dpm_reach_supervisor(void);
/* Under --recover, tell the supervisor those pairs of a JSON object. For any thread. */
void dpm_tell_news(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Send an object with one text. The link must be open. */
int dpm_send_text(const char *topic, const char *key, const char *text);
/* For an answer of the supervisor's. */
double dpm_patience_seconds(void);
/* Ask for a relaunch, and wait for this launch's end. */
_Noreturn void dpm_give_up(const char *reason);
/* The program is ending. After a death, that is for the wrong values that it has got. */
void dpm_give_up_if_lost(void);
/* In the owner: take the job's name, set the command of its spawns, and say how it has ended. */
int dpm_claim_name(void);
int dpm_set_newcomers_command(void);
void dpm_report_end(void);
/* Under --recover, the last news of any process. */
void dpm_report_exit(int status);
/* For dpm_job_divert_resizes. A size that this launch has no room for takes a handover. */
bool dpm_wish_for(int size, bool is_alone);

/* ---- reports.c ---- */

/* Both do nothing but in the world's asker. */
int dpm_report_changes(void);
int dpm_report_step(bool has_opened);
/* As a JSON list. */
enum { DPM_CHANGE_BYTES = 192 };
void dpm_spell_change(const dpm_change *change, char text[DPM_CHANGE_BYTES]);

/* ---- types.c ---- */

/* The type of an item, with a kind as in NumPy: one of "biufc", or 'V' for other bytes. */
typedef struct {
    char kind;
    int bytes;
} dpm_item_type;

/* A type that dpm cannot use has no bytes. */
dpm_item_type dpm_type_of(MPI_Datatype type);
dpm_item_type dpm_type_of_spec(const dpm_spec *spec);
enum { DPM_DTYPE_BYTES = 16 };
void dpm_spell_dtype(dpm_item_type type, char dtype[DPM_DTYPE_BYTES]);
/* The bytes of one real number that are not padding. */
size_t dpm_used_bytes(dpm_item_type type);
/* Both return whether the type is a real number, and the second whether it holds that exactly. */
bool dpm_read_number(dpm_item_type type, const void *item, long double *number);
bool dpm_write_number(dpm_item_type type, long double number, void *item);

/* ---- held.c: the data between two entries ---- */

/* What a call has named. For values and rows, axis 0 has the count or the width. */
enum { DPM_MOST_KEPT_AXES = 16, DPM_LONGEST_NAME = 200 };
typedef struct {
    int64_t length, halo, start, count;
} dpm_kept_axis;
/* Items are rows with these, and their `row_count` is that of the ids. Other data has all 0. */
typedef struct {
    const void *ids, *offsets;
    int id_bytes, offset_bytes;
    int64_t owned, room; /* the rows that the memory has, as far as dpm knows */
} dpm_kept_ids;
typedef struct {
    char *name;
    void *data;
    int64_t round; /* in which it was last named */
    dpm_form form;
    MPI_Datatype mpi_type; /* if the call had one */
    dpm_item_type type;
    int axis_count;
    int64_t row_count;
    dpm_kept_ids by_id;
    uint64_t id_digest; /* for dpm_check_ids */
    dpm_kept_axis axes[DPM_MOST_KEPT_AXES];
} dpm_kept;

enum { DPM_DESCRIPTION_BYTES = 64 + 24 * DPM_MOST_KEPT_AXES };
void dpm_describe_kept(const dpm_kept *kept, char text[DPM_DESCRIPTION_BYTES]);

/* The store that a checkpoint, a snapshot or a launch is to fill. It is empty. */
dpm_store *dpm_empty_held(void);
const dpm_store *dpm_held_store(void);
/* Add the run to a store, and take it from the held one, which has been filled. */
int dpm_add_run(dpm_store *store);
int dpm_adopt_run(void);
/* Hold a copy of a store that points into the program's memory. It takes the store over. */
int dpm_hold_copy(dpm_store *store);
/* Carry the held data through a change. Collective over its processes. */
int dpm_move_held(bool is_joiner);
/* NULL if there is none of that name. */
const dpm_datum *dpm_find_held(const char *name);
/* Check that the held datum, which may be NULL, fits, and fill values or rows from it. An array
 * then takes the second, which is collective. */
int dpm_fill(const dpm_kept *kept, const dpm_datum *datum);
int dpm_fill_array(const dpm_kept *kept, const dpm_split *split);
/* The held data is from that checkpoint; and whether the user accepts that it has other names. */
void dpm_name_origin(const char *folder);
bool dpm_may_differ(void);
/* The error for held data that does not fit. This thread's message says how. */
int dpm_refuse_misfit(void);

/* ---- kept_items.c ---- */

typedef enum { DPM_ITEM_IDS, DPM_ITEM_LENGTHS, DPM_ITEM_VALUES, DPM_ITEM_PARTS } dpm_item_part;
/* Give the name that the program knows, and return DPM_ITEM_PARTS for any other data. */
dpm_item_part dpm_part_of(const dpm_datum *datum, dpm_bytes *name);
/* Check the ids, and describe the owned items as rows, in the order of the parts. Collective. */
int dpm_list_item_parts(dpm_kept *kept, dpm_heap *heap, dpm_kept parts[DPM_ITEM_PARTS], int *count);
/* The held values, for dpm_fill, or NULL. The second then fills the memory, and is collective. */
const dpm_datum *dpm_find_held_items(const dpm_kept *kept);
int dpm_fill_items(dpm_kept *kept);

/* ---- outputs.c ---- */

/* Get the path of an open file, and return whether it is the program's, and not dpm's or MPI's. */
bool dpm_find_programs_file(int descriptor, char path[PATH_MAX]);
/* The program has opened that file for writing. */
void dpm_note_output(int descriptor, int flags);
/* DPM_ERR_USAGE if the set-up has made a file that the steps have added to. */
int dpm_require_no_emptied_output(void);
/* Add the files' lengths to a store, under that name; and take them from the held one. If the job
 * has gone back to a save, the second cuts the files back too, and is collective. */
#define DPM_OUTPUTS "dpm.outputs"
int dpm_add_outputs(dpm_store *store);
int dpm_adopt_outputs(bool has_gone_back);

/* ---- kept.c: the names of one entry ---- */

int dpm_keep_as(const dpm_kept *wanted);
/* Whether this step has named all that the first did. If so, begin the next step's round. */
bool dpm_pass_round(void);
/* If not, the error that names what is missing. */
int dpm_refuse_round(void);
int dpm_require_all_held_kept(void);
void dpm_forget_kept(void);
/* Make a store that points at the program's memory. The caller clears it. Collective. */
int dpm_list_kept(dpm_store *store);

/* ---- comm_world.c ---- */

/* A communicator that C has passed to a stand-in. */
static inline MPI_Comm dpm_comm_in(const void *argument)
{
    return (MPI_Comm)(intptr_t)argument; // NOLINT(performance-no-int-to-ptr)
}

/* From now on, refuse MPI_COMM_WORLD; with NULL, no longer. `caller` is in the program's code. */
void dpm_guard_comm_world(const void *caller);
/* For interposed.c. A `caller` is given for a query, which libraries may make. */
bool dpm_is_comm_world(const void *argument, bool is_fortran);
void dpm_note_comm_world(const char *call, const void *caller);
void dpm_note_abort(void);
/* DPM_ERR_USAGE if the program has used it. */
int dpm_require_no_comm_world(void);

/* ---- traffic.c. The pointers are arguments of MPI's calls, in C or in Fortran. ---- */

/* An entry begins, on that communicator. */
void dpm_follow_traffic(MPI_Comm comm);
void dpm_note_new_comm(const void *parent, const void *made, bool is_fortran);
void dpm_note_request(const char *call, const void *comm, const void *place, bool is_fortran);
/* Round a call that may complete those requests. The second is needed if the first says so. */
bool dpm_mark_requests(const void *list, int count, bool is_fortran);
void dpm_drop_completed(const void *list, int count, bool is_fortran);
/* DPM_ERR_USAGE if a message is under way. */
int dpm_require_no_traffic(void);

/* ---- inspection.c ---- */

/* Pass over the files that are open now, which the program has not opened itself. */
void dpm_note_open_files(void);
/* DPM_ERR_USAGE, on all members, says why a change would alter the answer. Collective. */
int dpm_inspect(const dpm_store *store, int checks);

/* ---- checkpoints.c ---- */

/* In the owner. The first gives the size of a relaunch's checkpoint, or 0. */
int dpm_claim_checkpoints(int *saved_size);
void dpm_claim_checkpoints_once_free(void);
void dpm_release_checkpoints(void);
/* The last kind has failed its inspection, and is all that a stop can do. */
typedef enum { DPM_ROUTINE_SAVE, DPM_LAST_SAVE, DPM_DOUBTFUL_SAVE } dpm_save_kind;
/* These are collective, except for the last if a member `has_died`. */
int dpm_resume_from_checkpoint(void);
int dpm_save_store(const dpm_store *store, dpm_save_kind kind);
int dpm_finish_writing(bool has_died);

/* ---- succession.c ---- */

/* In a successor, each collective: set the job's clock, fetch the data, and wait for the verdict.
 */
int dpm_await_brief(double *clock_shift);
int dpm_fetch_job(void);
int dpm_await_verdict_on_job(int *size_to_ask_for);
/* In a successor, wait to be ended. One that `tells` gives its thread's message as the reason. */
_Noreturn void dpm_fail_as_successor(bool tells);
/* Give the held data to a successor. After DPM_ERR_IO the job goes on here. Collective. */
int dpm_hand_over(void);

/* ---- deaths.c ---- */

/* Under --recover, outlive a death if this MPI can; and have errors on that communicator return. */
void dpm_begin_protection(void);
void dpm_protect_comm(MPI_Comm comm);
/* Collective. The last is over the survivors, and gives the size that the snapshot needs. */
int dpm_snapshot_store(dpm_store *store, double started);
int dpm_restore_held(void);
void dpm_repair_job(int *size);

/* ---- trace.c, labels.c ---- */

/* For `dpm check`: the first traced step from that one on, and add this one to the trace. The
 * second is collective. */
int64_t dpm_next_traced_step(int64_t step);
int dpm_trace(const dpm_store *store);

/* For --label: write out the lines so far, and put that rank before later ones, unless it is -1. */
void dpm_set_label(int rank);

/* ---- joining.c ---- */

/* In dpm_start, which has met that `problem` so far. The first is collective over the launch. */
int dpm_found_job(int problem);
int dpm_arrive_in_job(int problem);
/* The rest, once the program has come to dpm_enter or dpm_finish. Later calls do nothing. */
int dpm_join_job(bool will_compute);
void dpm_release_signals(void);

/* ---- entries.c ---- */

/* Take this process to the end of the job, without another entry. Collective. */
void dpm_end_entries(void);

/* ---- life.c ---- */

/* dpm_start. `caller` is in the program's code. */
int dpm_start_from(const void *caller, int *argc, char ***argv);

#endif
