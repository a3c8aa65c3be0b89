/* Writing a checkpoint: each member its own files, and then rank 0 the manifest.
 *
 * A large one is written from a copy while the job computes, by threads that do not call MPI. Each
 * leaves a receipt in the draft, and rank 0's commits the draft once all receipts are there. So the
 * checkpoint counts even if a step takes hours. */
#include "base/thread.h"
#include "platform/memory.h"
#include "store/private.h"

#include <dirent.h>
#include <math.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    LEAST_BEHIND_BYTES = 1
        << 24, /* of some member; less is written sooner than it is worth a thread */
    FILE_COST_BYTES = 1 << 18, /* that take as long to write as one more file to make and sync */
    LOOK_NANOSECONDS = 50000000,
};

struct dpm_save {
    dpm_world *world;
    int rank, size;
    dpm_save_options options; /* with copies of its own */
    dpm_heap heap;
    char draft[DPM_PATH_BYTES];
    dpm_extents extents;
    void *copy;               /* that those point into, if there was room for one */
    yyjson_mut_doc *manifest; /* on rank 0 */
    dpm_bytes receipt;        /* this member's: JSON, or else why it has failed */
    bool is_behind, has_thread;
    pthread_t thread;
    sem_t has_written, is_told;
    const dpm_bytes *receipts; /* that MPI has brought; NULL after a death */
    int status;                /* of the commit */
    char reason[DPM_MESSAGE_BYTES];
};

static bool is_receipt(dpm_bytes text)
{
    return text.size && ((const char *)text.data)[0] == '{';
}

static void write_own(dpm_save *save)
{
    if (dpm_write_files(&save->extents, save->draft, true, save->rank, &save->receipt) != DPM_OK) {
        char *text = strdup(dpm_error_message());
        save->receipt = (dpm_bytes){text, text ? strlen(text) : 0};
    }
    dpm_free_extents(&save->extents);
    free(save->copy);
    save->copy = NULL;
}

static int commit(dpm_save *save, const dpm_bytes *receipts)
{
    yyjson_mut_val *root = yyjson_mut_doc_get_root(save->manifest);
    yyjson_mut_val *files = yyjson_mut_obj_add_obj(save->manifest, root, "files");
    if (!receipts)
        return dpm_fail(DPM_ERR_IO, "a member has died");
    for (const dpm_bytes *own = receipts; own < receipts + save->size; own++) {
        if (!is_receipt(*own))
            return dpm_fail(DPM_ERR_IO, "%.*s", (int)own->size, (const char *)own->data);
        if (!dpm_merge_json(save->manifest, files, *own))
            return dpm_no_memory();
    }
    DPM_TRY(dpm_write_manifest(save->draft, root));
    return dpm_commit_draft(save->options.root, save->options.lineage.data, save->draft);
}

/* On rank 0. */
static void conclude(dpm_save *save, const dpm_bytes *receipts)
{
    save->status = commit(save, receipts) == DPM_OK ? DPM_OK : DPM_ERR_IO;
    snprintf(save->reason, sizeof save->reason, "%s", dpm_error_message());
    if (save->status != DPM_OK)
        dpm_discard(save->draft);
    else if (save->options.on_commit)
        save->options.on_commit(save->options.context);
}

/* ---- Behind the steps ---- */

static void name_receipt(int rank, char name[DPM_FILE_NAME_BYTES])
{
    snprintf(name, DPM_FILE_NAME_BYTES, "written-%d.json", rank);
}

/* NFS would remember for a minute that a name was missing, but lists anew. */
static int count_receipts(const char *draft)
{
    int count = 0;
    DIR *listing = opendir(draft);
    for (const struct dirent *entry; (entry = dpm_read_listing(listing));)
        count += strncmp(entry->d_name, "written-", strlen("written-")) == 0;
    if (listing)
        closedir(listing);
    return count;
}

/* One that is still being written is no JSON yet. */
static bool read_receipt(dpm_save *save, int rank, dpm_bytes *receipt)
{
    char name[DPM_FILE_NAME_BYTES];
    name_receipt(rank, name);
    int status = dpm_read_file(save->draft, name, DPM_MOST_MANIFEST_BYTES, receipt);
    yyjson_doc *whole = status == DPM_OK ? dpm_parse_json(*receipt) : NULL;
    yyjson_doc_free(whole);
    if (!whole)
        free(receipt->data);
    return whole && dpm_adopt(&save->heap, receipt->data);
}

static const dpm_bytes *await_receipts(dpm_save *save)
{
    dpm_bytes *found = dpm_adopt(&save->heap, calloc((size_t)save->size, sizeof *found));
    for (int count = 0;;) {
        if (found && count_receipts(save->draft) >= save->size)
            while (count < save->size && read_receipt(save, count, &found[count]))
                count++;
        if (count == save->size)
            return found;
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        long nanoseconds = until.tv_nsec + LOOK_NANOSECONDS;
        until =
            (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
        if (sem_timedwait(&save->is_told, &until) == 0)
            return save->receipts;
    }
}

static void *write_behind(void *subject)
{
    dpm_save *save = subject;
    write_own(save);
    dpm_extent file = {0};
    name_receipt(save->rank, file.file);
    dpm_view_bytes(&file.view, save->receipt.data, save->receipt.size);
    bool has_written = is_receipt(save->receipt);
    if (has_written) /* if this fails, the checkpoint waits for dpm_finish_save */
        dpm_write_files(&(dpm_extents){.items = &file, .count = 1}, save->draft, false, 0, NULL);
    sem_post(&save->has_written);
    if (!has_written)
        dpm_raise_flags(save->world, DPM_SAVE_FAILED);
    if (save->rank == 0)
        conclude(save, await_receipts(save));
    if (has_written && save->status != DPM_OK)
        dpm_raise_flags(save->world, DPM_SAVE_FAILED);
    return NULL;
}

/* The largest member's size stands for all on this host. */
static void copy_if_spare(dpm_save *save, double most_bytes)
{
    const dpm_table *table = save->world->table;
    int neighbours = 0;
    for (int rank = 0; rank < save->size; rank++)
        neighbours += strcmp(dpm_member_of(table, rank)->host, save->world->pool->self.host) == 0;
    if (dpm_can_spare(most_bytes * neighbours))
        save->copy = dpm_allocate_large(save->extents.bytes);
    if (!save->copy)
        return;
    char *place = save->copy;
    dpm_pack_extents(&save->extents, place);
    for (size_t i = 0; i < save->extents.count; i++) {
        dpm_view *view = &save->extents.items[i].view;
        size_t bytes = dpm_count_bytes(view);
        dpm_view_bytes(view, place, bytes);
        place += bytes;
    }
}

static void await_own(dpm_save *save)
{
    while (sem_wait(&save->has_written) != 0) { /* only a signal fails it */
    }
    sem_post(&save->has_written);
}

/* ---- The members' calls ---- */

static void free_save(dpm_save *save)
{
    dpm_free_extents(&save->extents);
    dpm_free_heap(&save->heap);
    yyjson_mut_doc_free(save->manifest);
    free(save->receipt.data);
    sem_destroy(&save->has_written);
    sem_destroy(&save->is_told);
    free(save);
}

static int add_facts(dpm_save *save, dpm_bytes facts)
{
    yyjson_mut_doc *manifest = save->manifest;
    yyjson_mut_val *root = yyjson_mut_doc_get_root(manifest);
    const dpm_lineage *lineage = save->options.lineage.data;
    char created[32];
    strftime(created, sizeof created, "%FT%T+00:00",
             gmtime_r(&(time_t){time(NULL)}, &(struct tm){0}));
    bool is_fine = yyjson_mut_obj_add_strcpy(manifest, root, "created", created) &&
                   yyjson_mut_obj_add_strcpy(manifest, root, "writer", lineage->writer) &&
                   dpm_merge_json(manifest, root, facts);
    return is_fine ? DPM_OK : dpm_fail(DPM_ERR_IO, "its manifest could not be made");
}

static int begin_draft(dpm_save *save, const dpm_save_options *options)
{
    if (options->lineage.size < dpm_lineage_bytes(0))
        return dpm_fail(DPM_ERR_ARGUMENT, "a save needs the lineage that dpm_load_checkpoint gave");
    void *lineage = dpm_adopt(&save->heap, malloc(options->lineage.size));
    save->options.root = dpm_adopt(&save->heap, strdup(options->root));
    if (!lineage || !save->options.root)
        return dpm_no_memory();
    save->options.lineage.data = memcpy(lineage, options->lineage.data, options->lineage.size);
    DPM_TRY(add_facts(save, options->facts));
    int status = dpm_begin_draft(options->root, lineage, save->draft);
    if (status != DPM_ERR_USAGE)
        return status;
    return dpm_fail(status, "%s. Give each job a directory of its own", dpm_error_message());
}

static size_t count_files(const dpm_extents *extents)
{
    size_t count = 0;
    for (size_t i = 0; i < extents->count; i++)
        count += extents->items[i].offset == 0;
    return count;
}

static int prepare(dpm_save *save, const dpm_store *store, const dpm_save_options *options)
{
    dpm_world *world = save->world;
    int status = dpm_describe_store(world, store, &save->manifest);
    if (status == DPM_ERR_LOST || status == DPM_ERR_MPI)
        return status;
    status = status == DPM_OK ? dpm_list_extents(store, &save->extents) : status;
    if (status == DPM_OK && save->rank == 0)
        status = begin_draft(save, options);
    double cost = (double)count_files(&save->extents) * FILE_COST_BYTES;
    cost = fmax((double)save->extents.bytes, fmin(cost, LEAST_BEHIND_BYTES));
    DPM_TRY(dpm_agree(world, "checkpoint(packed)", 0, status, cost));
    double most_bytes = world->votes.result.longest;
    DPM_TRY(dpm_broadcast(save->draft, sizeof save->draft, 0, world->inner));
    save->is_behind = options->may_go_on && most_bytes >= LEAST_BEHIND_BYTES;
    if (save->is_behind)
        copy_if_spare(save, most_bytes);
    return DPM_OK;
}

int dpm_begin_save(dpm_world *world, const dpm_store *store, const dpm_save_options *options,
                   dpm_save **made)
{
    dpm_save *save = calloc(1, sizeof *save);
    *made = NULL;
    if (!save)
        return dpm_no_memory();
    *save =
        (dpm_save){.world = world, .rank = world->rank, .size = world->size, .options = *options};
    sem_init(&save->has_written, 0, 0);
    sem_init(&save->is_told, 0, 0);
    int status = prepare(save, store, options);
    if (status != DPM_OK) {
        free_save(save);
        return status;
    }
    bool has_copy = save->copy != NULL;
    save->has_thread = save->is_behind && dpm_start_thread(&save->thread, write_behind, save);
    if (!save->has_thread)
        write_own(save);
    else if (!has_copy)
        await_own(save);
    *made = save;
    return DPM_OK;
}

bool dpm_is_behind(const dpm_save *save)
{
    return save->is_behind;
}

/* It takes no vote, since it also serves a world that has stopped. */
int dpm_finish_save(dpm_save *save, bool has_died, char **folder)
{
    MPI_Comm comm = save->world->inner;
    dpm_bytes *receipts = NULL, outcome = {0};
    if (save->has_thread)
        await_own(save);
    int status = has_died ? DPM_OK : dpm_gather_bytes(comm, save->receipt, &receipts);
    save->receipts = status == DPM_OK ? receipts : NULL;
    sem_post(&save->is_told);
    if (save->has_thread)
        pthread_join(save->thread, NULL);
    else if (save->rank == 0)
        conclude(save, save->receipts);
    *folder = save->rank == 0 && save->status == DPM_OK ? strdup(save->draft) : NULL;
    if (save->status != DPM_OK)
        outcome = (dpm_bytes){save->reason, strlen(save->reason)};
    if (status == DPM_OK && !has_died)
        status = dpm_share_bytes(comm, 0, &outcome);
    if (status == DPM_OK && outcome.size)
        status = dpm_fail(DPM_ERR_IO, "%s", (const char *)outcome.data);
    if (outcome.data != save->reason)
        free(outcome.data);
    free(receipts);
    free_save(save);
    return status;
}
