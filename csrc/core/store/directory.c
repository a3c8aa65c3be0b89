/* The directory of a job's checkpoints. One appears, and disappears, by a rename.
 *
 * Many file systems keep locks within a node, or have none. So safety rests on something else:
 * every draft and checkpoint names the run that wrote it, and a run that finds one which is not of
 * its lineage writes and deletes no more. */
#include "store/private.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char digits[] = "0123456789", draft_suffix[] = ".partial", unknown[] = "?";

/* What follows that start, or NULL. */
static const char *after(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : NULL;
}

static const char *writer_in(const char *name)
{
    const char *writer = after(name, "writer-");
    return writer && *writer && !writer[strspn(writer, "0123456789abcdef")] ? writer : NULL;
}

static bool is_drafts_file(const char *name)
{
    const char *rank = after(name, "written-");
    size_t length = rank ? strspn(rank, digits) : 0;
    return writer_in(name) || (length && strcmp(rank + length, ".json") == 0);
}

static bool parse_name(const char *name, dpm_folder *folder)
{
    const char *number = after(name, "dpm-");
    size_t length = number ? strspn(number, digits) : 0;
    if (length < 6 || length > 18 || (number[length] && strcmp(number + length, draft_suffix) != 0))
        return false;
    *folder = (dpm_folder){.number = strtoll(number, NULL, 10), .is_draft = number[length] != '\0'};
    memcpy(folder->name, name, strlen(name));
    return true;
}

/* It is empty for a checkpoint that names none. */
static void read_writer(const char *path, dpm_folder *folder)
{
    snprintf(folder->writer, sizeof folder->writer, "%s", unknown);
    if (folder->is_draft) {
        DIR *listing = opendir(path);
        for (const struct dirent *entry; (entry = dpm_read_listing(listing));)
            if (writer_in(entry->d_name))
                snprintf(folder->writer, sizeof folder->writer, "%.39s", writer_in(entry->d_name));
        if (listing)
            closedir(listing);
        return;
    }
    dpm_bytes text;
    int status = dpm_read_file(path, DPM_MANIFEST, DPM_MOST_MANIFEST_BYTES, &text);
    yyjson_doc *manifest = status == DPM_OK ? dpm_parse_json(text) : NULL;
    const char *writer = yyjson_get_str(yyjson_obj_get(yyjson_doc_get_root(manifest), "writer"));
    if (yyjson_is_obj(yyjson_doc_get_root(manifest)))
        snprintf(folder->writer, sizeof folder->writer, "%s", writer ? writer : "");
    yyjson_doc_free(manifest);
    free(text.data);
}

static int newest_first(const void *a, const void *b)
{
    const dpm_folder *first = a, *second = b;
    return (first->number < second->number) - (first->number > second->number);
}

static int add_folders(const char *root, DIR *listing, bool with_writers, dpm_lineage **list)
{
    for (const struct dirent *entry; (entry = dpm_read_listing(listing));) {
        dpm_folder folder;
        char path[DPM_PATH_BYTES];
        struct stat details;
        if (!parse_name(entry->d_name, &folder))
            continue;
        bool exists = stat(dpm_join(path, root, folder.name), &details) == 0;
        if (!exists && errno != ENOENT)
            return dpm_io_error(path);
        folder.is_folder = exists && S_ISDIR(details.st_mode);
        if (with_writers)
            read_writer(path, &folder);
        dpm_lineage *longer = realloc(*list, dpm_lineage_bytes((*list)->count + 1));
        if (!longer)
            return dpm_no_memory();
        *list = longer;
        longer->folders[longer->count++] = folder;
    }
    return errno ? dpm_io_error(root) : DPM_OK;
}

int dpm_list_folders(const char *root, bool with_writers, dpm_lineage **list)
{
    *list = calloc(1, sizeof **list);
    if (!*list)
        return dpm_no_memory();
    dpm_make_token((*list)->writer, 33);
    DIR *listing = opendir(root);
    if (!listing)
        return dpm_io_error(root);
    int status = add_folders(root, listing, with_writers, list);
    closedir(listing);
    qsort((*list)->folders, (*list)->count, sizeof(dpm_folder), newest_first);
    return status;
}

static const dpm_folder *find_inherited(const dpm_lineage *lineage, const dpm_folder *folder)
{
    for (size_t i = 0; i < lineage->count; i++)
        if (strcmp(lineage->folders[i].name, folder->name) == 0)
            return &lineage->folders[i];
    return NULL;
}

/* A passing error may have hidden who wrote a checkpoint. A draft's may be yet to say. */
static bool is_in_lineage(const dpm_lineage *lineage, const dpm_folder *folder)
{
    const dpm_folder *inherited = find_inherited(lineage, folder);
    return strcmp(folder->writer, lineage->writer) == 0 ||
           (inherited && (strcmp(inherited->writer, folder->writer) == 0 ||
                          (!folder->is_draft && strcmp(inherited->writer, unknown) == 0)));
}

static int refuse_rival(const char *root, const char *name)
{
    return dpm_fail(
        DPM_ERR_USAGE,
        "another job is keeping its checkpoints in %s: it has written %s since this run "
        "began",
        root, name);
}

static int list_without_rivals(const char *root, const dpm_lineage *lineage, dpm_lineage **present)
{
    DPM_TRY(dpm_list_folders(root, true, present));
    for (size_t i = 0; i < (*present)->count; i++) {
        const dpm_folder *folder = &(*present)->folders[i];
        if (strcmp(folder->writer, unknown) != 0 && !is_in_lineage(lineage, folder))
            return refuse_rival(root, folder->name);
    }
    return DPM_OK;
}

static void remove_files(const char *folder, bool are_stored_ones_too)
{
    char path[DPM_PATH_BYTES];
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; (entry = dpm_read_listing(listing));)
        if (is_drafts_file(entry->d_name) ||
            (are_stored_ones_too && dpm_is_stored_file(entry->d_name)))
            unlink(dpm_join(path, folder, entry->d_name));
    if (listing)
        closedir(listing);
}

void dpm_discard(const char *folder)
{
    remove_files(folder, true);
    rmdir(folder);
}

static void retire(const char *root, const dpm_folder *folder)
{
    char path[DPM_PATH_BYTES], draft[DPM_PATH_BYTES + sizeof draft_suffix];
    struct stat details;
    if (lstat(dpm_join(path, root, folder->name), &details) != 0 || S_ISLNK(details.st_mode))
        return;
    snprintf(draft, sizeof draft, "%s%s", path, folder->is_draft ? "" : draft_suffix);
    if (folder->is_draft || rename(path, draft) == 0)
        dpm_discard(draft);
}

static int make_draft(const char *root, const dpm_lineage *lineage, const dpm_lineage *present,
                      char draft[DPM_PATH_BYTES])
{
    int64_t last = present->count ? present->folders[0].number : 0;
    last = lineage->count && lineage->folders[0].number > last ? lineage->folders[0].number : last;
    char name[64], mark[DPM_PATH_BYTES];
    snprintf(name, sizeof name, "dpm-%06" PRId64 "%s", last + 1, draft_suffix);
    if (mkdir(dpm_join(draft, root, name), 0777) != 0) /* of two jobs, only one can */
        return errno == EEXIST ? refuse_rival(root, name) : dpm_io_error(draft);
    snprintf(name, sizeof name, "writer-%s", lineage->writer);
    int descriptor = open(dpm_join(mark, draft, name), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return dpm_io_error(mark);
    close(descriptor);
    for (size_t i = 0; i < present->count; i++)
        if (present->folders[i].is_draft)
            retire(root, &present->folders[i]);
    return DPM_OK;
}

int dpm_begin_draft(const char *root, const dpm_lineage *lineage, char draft[DPM_PATH_BYTES])
{
    struct stat details;
    if (stat(root, &details) != 0 || !S_ISDIR(details.st_mode)) {
        DPM_TRY(dpm_make_folders(root));
        dpm_say("%s was removed during the run, with its checkpoints, and has been made again",
                root);
    }
    dpm_lineage *present = NULL;
    int status = list_without_rivals(root, lineage, &present);
    status = status == DPM_OK ? make_draft(root, lineage, present, draft) : status;
    free(present);
    return status;
}

static int sync_folder(const char *folder)
{
    int descriptor = open(folder, O_RDONLY | O_CLOEXEC);
    int status = descriptor >= 0 && fsync(descriptor) == 0 ? DPM_OK : dpm_io_error(folder);
    if (descriptor >= 0)
        close(descriptor);
    return status;
}

static int rename_draft(const char *root, char draft[DPM_PATH_BYTES])
{
    char folder[DPM_PATH_BYTES];
    snprintf(folder, sizeof folder, "%.*s", (int)(strlen(draft) - strlen(draft_suffix)), draft);
    DPM_TRY(sync_folder(draft));
    if (rename(draft, folder) != 0)
        return dpm_io_error(draft);
    DPM_TRY(sync_folder(root));
    memcpy(draft, folder, sizeof folder);
    remove_files(folder, false); /* only now, since a draft must name its writer to the last */
    return DPM_OK;
}

int dpm_commit_draft(const char *root, const dpm_lineage *lineage, char draft[DPM_PATH_BYTES])
{
    dpm_lineage *older = NULL;
    int status = list_without_rivals(root, lineage, &older);
    status = status == DPM_OK ? rename_draft(root, draft) : status;
    bool has_good_one = false;
    for (size_t i = 0; status == DPM_OK && i < older->count; i++) {
        const dpm_folder *folder = &older->folders[i], *inherited = find_inherited(lineage, folder);
        if (folder->is_draft || !folder->is_folder || !is_in_lineage(lineage, folder))
            continue;
        if (has_good_one || (inherited && inherited->is_damaged))
            retire(root, folder);
        else
            has_good_one = true;
    }
    free(older);
    return status;
}
