/* Where a store can go: to another world, to a disk, into the members' memory, or to another
 * launch. A store that is to be filled starts empty, and its caller clears it also after an error.
 */
#ifndef DPM_STORE_CALLS_H
#define DPM_STORE_CALLS_H

#include "recovery/recovery.h"
#include "store/store.h"

/* ---- A resize ---- */

/* Fill a new member's store with its arrays and rows, and a joiner's with the old rank 0's values
 * too. Shares do not move. A datum that stays keeps its `data` and `owner`. A joiner's `old` is
 * ignored. If a member has no room, all get DPM_ERR_MEMORY.
 * Collective over the processes of a change. */
int dpm_move_store(dpm_world *world, const dpm_store *old, dpm_store *store);

/* ---- Checkpoints ---- */

/* Make a directory, and keep other jobs out of it where the file system has locks. It waits that
 * long for another's lock, and then gives DPM_ERR_USAGE. Both are local. */
typedef struct dpm_lock dpm_lock;
int dpm_lock_directory(const char *root, double seconds, dpm_lock **lock);
void dpm_unlock_directory(dpm_lock *lock);

/* A binding's say on a manifest. It may replace the text, which is from malloc. It gives
 * DPM_ERR_DAMAGED if its own keys are wrong. One that `is_old` fails the checksum of this version,
 * and it must bring that up to date if it is of an earlier one. */
typedef struct {
    int (*review)(void *context, const char *folder, bool is_old, dpm_bytes *text);
    void *context;
} dpm_reviewer;

/* The error for a file that a call has failed to read, with that errno. */
int dpm_unreadable(const char *name, int error);

/* All three are from malloc. */
typedef struct {
    dpm_bytes lineage, manifest;
    char *folder; /* NULL if there is no checkpoint */
    uint64_t bytes;
} dpm_loaded;
void dpm_free_loaded(dpm_loaded *loaded);

/* Fill the store from the newest checkpoint that is whole. `reviewer` may be NULL. Collective. */
int dpm_load_checkpoint(dpm_world *world, const char *root, const dpm_reviewer *reviewer,
                        dpm_store *store, dpm_loaded *loaded);
/* The size of the world that saved the newest checkpoint, or 0. Local. */
int dpm_find_saved_size(const char *root, const dpm_reviewer *reviewer, int *size);

typedef struct {
    const char *root;
    dpm_bytes lineage;
    dpm_bytes facts; /* on rank 0, further keys of the manifest, as JSON */
    bool may_go_on;  /* before all is written */
    /* Called on rank 0 once the checkpoint counts, perhaps in another thread. Optional. */
    void (*on_commit)(void *context);
    void *context;
} dpm_save_options;

/* Begin a checkpoint. The store may then change. DPM_ERR_IO says why there will be none. If
 * writing goes on behind the steps and fails, it raises DPM_SAVE_FAILED. Collective. */
typedef struct dpm_save dpm_save;
int dpm_begin_save(dpm_world *world, const dpm_store *store, const dpm_save_options *options,
                   dpm_save **save);
bool dpm_is_behind(const dpm_save *save);
/* Wait until it is whole, or give DPM_ERR_IO. Rank 0 gets its path, from malloc. It frees the save.
 * Collective, unless a member `has_died`: then only rank 0 learns the outcome. */
int dpm_finish_save(dpm_save *save, bool has_died, char **folder);

/* ---- Snapshots and repair ---- */

/* One process's snapshots. NULL without memory. Both are local. */
typedef struct dpm_guard dpm_guard;
dpm_guard *dpm_new_guard(dpm_world *world, dpm_recovery *recovery);
void dpm_free_guard(dpm_guard *guard);
/* Local. Let go of the snapshots. */
void dpm_drop_snapshots(dpm_guard *guard);

/* DPM_ERR_LOST unless all members are alive, and none knows of a death. With a peer gone, MPI can
 * return wrong data without an error. Collective. */
int dpm_certify(dpm_world *world);

/* Keep a copy of the store, and give one to a partner. The job has taken that many `steps` in all,
 * and began to pause at `started`, by dpm_seconds. Collective. */
int dpm_take_snapshot(dpm_guard *guard, const dpm_store *store, int64_t steps, double started);

/* How far a process had come when it noticed a death. */
typedef struct {
    int64_t steps, step; /* of all loops, and the next of the outermost */
    double time;         /* by the job's clock */
} dpm_progress;

/* Rebuild the pool and the world. The world must then grow to *size, and be restored. `progress`
 * gets the earliest time. After an error the job is beyond repair. Collective over the survivors.
 */
int dpm_repair(dpm_guard *guard, dpm_progress *progress, int *size);

/* Fill the store from the snapshot that the repair has chosen. *witness is a rank that took part
 * in it. Collective. */
int dpm_restore_snapshot(dpm_guard *guard, dpm_store *store, int *witness, uint64_t *bytes_moved);

/* ---- The safe point. All is local, but every member must make the same calls. ---- */

/* Turn the outcome of dpm_finish_step into what the members must do before the step, as dpm_flags.
 * `planned` has those that all have chosen for it themselves. */
int dpm_decide(dpm_world *world, const dpm_guard *guard, int outcome, int planned);

/* Begin a run that saves at that interval, or with 0 only when it is told to. */
enum { DPM_SAVE_SECONDS = 300 };
void dpm_pace_saves(dpm_world *world, double interval_seconds);
/* Save at the next safe point at which the members meet; and say that they have, or have tried. */
void dpm_owe_save(dpm_world *world);
void dpm_note_save(dpm_world *world, double seconds_taken);

/* ---- A handover ---- */

typedef struct {
    const char *folder;  /* that all hosts share; or NULL, to serve the data from memory */
    const char *address; /* for dpm_listen_towards, to serve other hosts; or NULL */
    const char *key;     /* the secret that both launches have */
} dpm_way;

/* Offer the store to a successor, until it is withdrawn. Rank 0 gets the parcel, from malloc, which
 * tells the successor where it all is. DPM_ERR_IO says why it cannot be offered. Collective. */
typedef struct dpm_supply dpm_supply;
int dpm_offer_store(dpm_world *world, const dpm_store *store, const dpm_way *way,
                    dpm_supply **supply, dpm_bytes *parcel);
/* Local. It may be NULL. */
void dpm_withdraw_supply(dpm_supply *supply);
/* Fill the store in a successor. Every member has the parcel. Collective. */
int dpm_fetch_store(dpm_world *world, dpm_bytes parcel, const char *key, dpm_store *store,
                    uint64_t *bytes);
/* Do now what would lengthen the pause of a handover between hosts. Local. */
void dpm_prepare_cipher(void);

#endif
