/* Reading the newest checkpoint that is whole, at any size. A file counts as damaged only if every
 * member finds it so. One that a host cannot read may be sound, and is never passed over. */
#include "store/private.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const struct timespec pauses[] = {{0, 200000000}, {1, 0}}; /* before a file is tried again */
enum { PAUSE_COUNT = sizeof pauses / sizeof *pauses, MOST_ATTEMPTS = 3 };

typedef struct {
    dpm_world *world;
    const dpm_reviewer *reviewer;
    char folder[DPM_PATH_BYTES];
    dpm_bytes manifest;
    dpm_reading reading;
    dpm_store *store;
} loader;

static bool is_about_files(int status)
{
    return status == DPM_ERR_DAMAGED || status == DPM_ERR_UNREADABLE;
}

/* This thread's message is the problem. */
static int refuse_unreadable(const char *host, const char *folder)
{
    return dpm_fail(
        DPM_ERR_USAGE,
        "%s cannot read the checkpoint %s, which may well be sound: %s. Nothing has been "
        "changed. See that every host can read that folder, and run the job again",
        host, folder, dpm_error_message());
}

/* Give all members any error that is not about files, and the greatest `number`. */
static int vote(dpm_world *world, int status, double *number)
{
    DPM_TRY(dpm_agree(world, "resume()", 0, is_about_files(status) ? DPM_OK : status, *number));
    *number = world->votes.result.longest;
    return DPM_OK;
}

/* With NULL, it is the manifest. */
static int check_alone(const loader *own, const dpm_file *file)
{
    if (file) {
        dpm_file_reader reader = {.folder = own->folder};
        return dpm_close_reader(&reader, dpm_check_file(&reader, file, true));
    }
    dpm_bytes text = {0};
    int status = dpm_read_manifest(own->folder, own->reviewer, &text);
    free(text.data);
    return status;
}

/* All members check a file that one has failed to read. Returns DPM_OK if they now can. */
static int judge(const loader *own, const dpm_file *file)
{
    dpm_world *world = own->world;
    for (int tries = 0;; tries++) {
        int status = check_alone(own, file);
        double worst = status == DPM_ERR_UNREADABLE ? 2 : status != DPM_OK;
        double is_in_doubt = status != DPM_ERR_DAMAGED;
        DPM_TRY(vote(world, status, &worst));
        if (worst == 0)
            return DPM_OK;
        DPM_TRY(vote(world, status, &is_in_doubt));
        if (is_in_doubt == 0)
            return dpm_share_error_of(world->inner, 0, status);
        if (tries == PAUSE_COUNT) {
            bool is_witness = status == (worst > 1 ? DPM_ERR_UNREADABLE : DPM_ERR_DAMAGED);
            return dpm_share_error(
                world->inner,
                is_witness ? refuse_unreadable(world->pool->self.host, own->folder) : DPM_OK);
        }
        nanosleep(&pauses[tries], NULL);
    }
}

/* Each file is at least opened by somebody, and one that has only a header is read. */
static int read_files(const loader *own, const dpm_file **suspect)
{
    const dpm_reading *reading = &own->reading;
    dpm_file_reader reader = {.folder = own->folder};
    int status = dpm_read_planned(reading, own->store, dpm_read_items, &reader);
    for (size_t i = (size_t)own->world->rank; i < reading->file_count && status == DPM_OK;
         i += (size_t)own->world->size)
        status = dpm_check_file(&reader, &reading->files[i], reading->files[i].bytes <= 4096);
    status = dpm_close_reader(&reader, status);
    *suspect = reader.file;
    return status;
}

/* DPM_ERR_UNREADABLE, on all members, says that a read has failed and may now succeed. */
static int attempt(loader *own)
{
    dpm_world *world = own->world;
    int status =
        world->rank ? DPM_OK : dpm_read_manifest(own->folder, own->reviewer, &own->manifest);
    double failure = status != DPM_OK;
    DPM_TRY(vote(world, status, &failure));
    const dpm_file *suspect = NULL;
    if (failure == 0) {
        DPM_TRY(dpm_share_bytes(world->inner, 0, &own->manifest));
        status = dpm_plan_reading(own->manifest, world->size, own->store, &own->reading);
        DPM_TRY(dpm_share_error(world->inner, status));
        status = read_files(own, &suspect);
        failure = is_about_files(status) ? (double)(suspect - own->reading.files) + 1 : 0;
        DPM_TRY(vote(world, status, &failure));
        if (failure == 0)
            return DPM_OK;
        suspect = &own->reading.files[(size_t)failure - 1];
    }
    DPM_TRY(judge(own, suspect));
    return dpm_fail(DPM_ERR_UNREADABLE, "%s can be read only now and then",
                    suspect ? suspect->name : DPM_MANIFEST);
}

static int load_folder(loader *own, dpm_loaded *loaded)
{
    for (int attempts = 1;; attempts++) {
        int status = attempt(own);
        loaded->bytes = own->reading.bytes;
        dpm_free_reading(&own->reading);
        if (status == DPM_OK) {
            loaded->manifest = own->manifest;
            loaded->folder = strdup(own->folder);
            return loaded->folder ? dpm_fill_halos(own->world, own->store) : dpm_no_memory();
        }
        dpm_clear_store(own->store);
        free(own->manifest.data);
        own->manifest = (dpm_bytes){0};
        if (status != DPM_ERR_UNREADABLE)
            return status;
        if (attempts == MOST_ATTEMPTS)
            return refuse_unreadable("a host", own->folder);
    }
}

static bool is_checkpoint(const dpm_folder *folder)
{
    return folder->is_folder && !folder->is_draft;
}

static double newest_number(const dpm_lineage *list)
{
    for (size_t i = 0; list && i < list->count; i++)
        if (is_checkpoint(&list->folders[i]))
            return (double)list->folders[i].number;
    return -1;
}

/* Give all members rank 0's list, unless one sees a later checkpoint than it has. */
static int share_list(dpm_world *world, const char *root, dpm_bytes *lineage)
{
    const char *first_host = dpm_member_of(world->table, 0)->host;
    dpm_lineage *own = NULL;
    int status = dpm_list_folders(root, world->rank == 0, &own);
    double newest = newest_number(own);
    if (world->rank == 0 && own)
        *lineage = (dpm_bytes){own, dpm_lineage_bytes(own->count)};
    else
        free(own);
    if (status == DPM_ERR_IO) /* any other member will fail to read what is listed */
        status = world->rank ? DPM_OK : refuse_unreadable(first_host, root);
    DPM_TRY(vote(world, status, &newest));
    DPM_TRY(dpm_share_bytes(world->inner, 0, lineage));
    if (newest <= newest_number(lineage->data))
        return DPM_OK;
    char folder[DPM_PATH_BYTES];
    snprintf(folder, sizeof folder, "%s/dpm-%06.0f", root, newest);
    dpm_set_message("only other hosts see it");
    return refuse_unreadable(first_host, folder);
}

int dpm_load_checkpoint(dpm_world *world, const char *root, const dpm_reviewer *reviewer,
                        dpm_store *store, dpm_loaded *loaded)
{
    *loaded = (dpm_loaded){0};
    store->rank = world->rank;
    DPM_TRY(share_list(world, root, &loaded->lineage));
    dpm_lineage *lineage = loaded->lineage.data;
    loader own = {.world = world, .reviewer = reviewer, .store = store};
    char damage[DPM_MESSAGE_BYTES / 2] = "";
    for (dpm_folder *folder = lineage->folders; folder < lineage->folders + lineage->count;
         folder++) {
        if (!is_checkpoint(folder))
            continue;
        dpm_join(own.folder, root, folder->name);
        int status = load_folder(&own, loaded);
        if (status == DPM_OK && damage[0] && world->rank == 0)
            dpm_say("%s. Using %s", damage, folder->name);
        if (status != DPM_ERR_DAMAGED)
            return status;
        folder->is_damaged = true;
        dpm_set_message("%s%s%s is damaged: %s", damage, damage[0] ? "; " : "", own.folder,
                        dpm_error_message());
        snprintf(damage, sizeof damage, "%s", dpm_error_message());
    }
    if (!damage[0])
        return DPM_OK;
    return dpm_fail(DPM_ERR_USAGE, "%s. None is left. To start afresh, remove %s", damage, root);
}

int dpm_find_saved_size(const char *root, const dpm_reviewer *reviewer, int *size)
{
    dpm_lineage *list = NULL;
    int64_t found = 0;
    int status = dpm_list_folders(root, false, &list);
    for (size_t i = 0; status == DPM_OK && !found && i < list->count; i++) {
        char folder[DPM_PATH_BYTES];
        dpm_bytes text = {0};
        if (!is_checkpoint(&list->folders[i]))
            continue;
        status = dpm_read_manifest(dpm_join(folder, root, list->folders[i].name), reviewer, &text);
        yyjson_doc *manifest = status == DPM_OK ? dpm_parse_json(text) : NULL;
        if (!dpm_get_integer(yyjson_obj_get(yyjson_doc_get_root(manifest), "size"), 1, 1 << 30,
                             &found))
            found = 0;
        yyjson_doc_free(manifest);
        free(text.data);
        status = is_about_files(status) ? DPM_OK : status; /* the resume will tell which */
    }
    free(list);
    *size = (int)found;
    return status;
}

void dpm_free_loaded(dpm_loaded *loaded)
{
    free(loaded->lineage.data);
    free(loaded->manifest.data);
    free(loaded->folder);
    *loaded = (dpm_loaded){0};
}
