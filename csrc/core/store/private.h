/* What the store's files need of each other. Each uses only those listed before it. A function is
 * local unless it says otherwise. */
#ifndef DPM_STORE_PRIVATE_H
#define DPM_STORE_PRIVATE_H

#include "base/arena.h"
#include "base/error.h"
#include "base/json.h"
#include "store/calls.h"
#include "store/view.h"
#include "world/world.h"

#include <dirent.h>
#include <errno.h>

/* ---- spec.c and store.c ---- */

/* Read one number for each split axis, as a spec's `axis` has them: alone, or in a list. */
bool dpm_get_by_axis(const dpm_spec *spec, yyjson_val *value, int64_t least, int64_t most,
                     int64_t *numbers);

/* Both splits last as long as the store. */
int dpm_split_evenly(dpm_store *store, const dpm_spec *spec, int size, const dpm_split **split);
int dpm_split_into(dpm_store *store, const dpm_axis *axes, int axis_count, const dpm_range *boxes,
                   int size, const dpm_split **split);

/* All of this member's data. An array's box is the padded one, and any other has one axis. */
void dpm_view_datum(const dpm_store *store, const dpm_datum *datum, dpm_view *view);

/* Have all data allocated, or give DPM_ERR_MEMORY. */
int dpm_make_room(dpm_store *store);
/* Fill the ghosts that neighbours can. Collective over the world. */
int dpm_fill_halos(dpm_world *world, const dpm_store *store);

/* ---- safe_point.c ---- */

/* The pace of saves, with its wait counted from now, for a process with another clock. */
dpm_save_pace dpm_export_pace(const dpm_world *world);
void dpm_import_pace(dpm_world *world, dpm_save_pace pace);

/* ---- image.c ---- */

/* Put that many data, from `first` on, into one block from malloc: all about those for which
 * `choose` does not give DPM_OMITTED, and the bytes of those for which it gives DPM_WHOLE. */
typedef enum { DPM_OMITTED, DPM_DESCRIBED, DPM_WHOLE } dpm_inclusion;
int dpm_make_image(const dpm_store *store, size_t first, size_t count,
                   dpm_inclusion (*choose)(const dpm_datum *datum), dpm_bytes *image);
/* Add an image's data, which point into it. It is from a world of that size. */
int dpm_read_image(dpm_bytes image, int size, dpm_store *store);

/* ---- extents.c ---- */

enum { DPM_FILE_NAME_BYTES = 64 };
#define DPM_MANIFEST "manifest.json"
#define DPM_VALUES_FILE "values.bin"

/* A stretch of a file, and the memory that has its content. */
typedef struct {
    char file[DPM_FILE_NAME_BYTES];
    uint64_t offset;
    dpm_view view;
} dpm_extent;

/* A member's files, each as a run of extents. Start it as {0}. */
typedef struct {
    dpm_extent *items;
    size_t count, bytes;
    dpm_heap heap;
} dpm_extents;

/* The boxes that a rank stores of an array: its own, and then those of its ghosts that no neighbour
 * can refill. They do not overlap. Sets the one of that number, or returns false. */
bool dpm_stored_box(const dpm_split *split, int rank, int number, dpm_range *box);
/* The file of the `index`th datum of its form. */
void dpm_name_file(dpm_form form, size_t index, int rank, int number,
                   char name[DPM_FILE_NAME_BYTES]);
/* Whether any version of the format has a file of that name. */
bool dpm_is_stored_file(const char *name);
/* The .npy header for a box of an array or for a range of rows, from malloc. */
dpm_bytes dpm_make_header(const dpm_spec *spec, const dpm_range *box);

int dpm_list_extents(const dpm_store *store, dpm_extents *extents);
/* Stream all files, one after the other, into that memory. */
void dpm_pack_extents(const dpm_extents *extents, char *packed);
void dpm_free_extents(dpm_extents *extents);

/* ---- manifest.c ---- */

/* On rank 0, make a manifest without its `files`. Collective over the world. */
int dpm_describe_store(dpm_world *world, const dpm_store *store, yyjson_mut_doc **manifest);

/* ---- reading.c ---- */

typedef struct {
    const char *name;
    int rank;        /* that wrote it */
    uint64_t before; /* the bytes in the earlier files of that rank */
    uint64_t bytes, chunk_bytes;
    yyjson_val *checksums; /* one for each chunk, or NULL */
} dpm_file;

/* What one member is to read, by a manifest. Start it as {0}. */
typedef struct {
    yyjson_doc *manifest;
    int size; /* that wrote it */
    dpm_file *files;
    size_t file_count;
    uint64_t bytes; /* of them all */
    dpm_arena reads;
} dpm_reading;

/* Check a manifest, and add to the store the data of its member in a world of that size, as yet
 * without memory. DPM_ERR_DAMAGED says how it is at odds. */
int dpm_plan_reading(dpm_bytes manifest, int size, dpm_store *store, dpm_reading *reading);
/* Fill `target` from the items of the box `stored`, which lie in the file from `offset` on. */
typedef int (*dpm_source_of_items)(void *context, const dpm_file *file, uint64_t offset,
                                   const dpm_range *stored, const dpm_view *target);
int dpm_read_planned(const dpm_reading *reading, dpm_store *store, dpm_source_of_items source,
                     void *context);
void dpm_free_reading(dpm_reading *reading);

/* ---- files.c ---- */

enum { DPM_PATH_BYTES = 4096 };
/* Returns `path`, which is empty if it would be too long. */
char *dpm_join(char path[DPM_PATH_BYTES], const char *folder, const char *name);
/* DPM_ERR_IO, with errno's message. */
int dpm_io_error(const char *path);

/* Make the files in that folder, or with NULL only list them. `receipt` gets the entries of `files`
 * in a manifest, as JSON from malloc. Durable ones are synced, and have checksums. */
int dpm_write_files(const dpm_extents *extents, const char *folder, bool is_durable, int rank,
                    dpm_bytes *receipt);

/* Reads files, and checks every chunk that it touches. Start it with the folder alone. Its errors
 * are DPM_ERR_DAMAGED and DPM_ERR_UNREADABLE, and `file` is then the one at fault. */
typedef struct {
    const char *folder;
    const dpm_file *file;
    int descriptor;
    uint64_t position; /* up to which the file has been summed */
    uint32_t checksum; /* of its chunk so far */
    char *buffer;
    size_t buffered; /* the bytes before `position` that it has */
} dpm_file_reader;

/* A dpm_source_of_items. What it has read is checked only once the reader is closed. */
int dpm_read_items(void *reader, const dpm_file *file, uint64_t offset, const dpm_range *stored,
                   const dpm_view *target);
/* Check a file's size, and if asked all of its content. */
int dpm_check_file(dpm_file_reader *reader, const dpm_file *file, bool has_content_checked);
/* Returns `status`, unless that is DPM_OK. */
int dpm_close_reader(dpm_file_reader *reader, int status);
/* A whole file of at most that size, from malloc and with a NUL after it. */
int dpm_read_file(const char *folder, const char *name, size_t most_bytes, dpm_bytes *content);

/* ---- lock.c and directory.c ---- */

/* Make a folder, and any above it. */
int dpm_make_folders(const char *path);

enum { DPM_MOST_MANIFEST_BYTES = 1 << 28, DPM_WRITER_BYTES = 40, DPM_FOLDER_NAME_BYTES = 32 };

/* A checkpoint or a draft. */
typedef struct {
    char name[DPM_FOLDER_NAME_BYTES];
    char writer[DPM_WRITER_BYTES]; /* "?" if there is no telling */
    int64_t number;
    bool is_draft, is_folder, is_damaged;
} dpm_folder;

/* The next entry; or NULL, with errno 0 at the end. The listing may be NULL. */
static inline const struct dirent *dpm_read_listing(DIR *listing)
{
    errno = 0;
    return listing ? readdir(listing) : NULL;
}

/* What a run may replace: what it writes, and what was there when it began. It is fixed before the
 * first step, and a binding carries it through every change as plain bytes. */
typedef struct {
    char writer[DPM_WRITER_BYTES];
    size_t count;
    dpm_folder folders[]; /* newest first */
} dpm_lineage;

static inline size_t dpm_lineage_bytes(size_t count)
{
    return sizeof(dpm_lineage) + count * sizeof(dpm_folder);
}

/* List what the directory has, for a new writer. The caller frees the list. */
int dpm_list_folders(const char *root, bool with_writers, dpm_lineage **list);
/* Make a draft, and remove earlier ones. DPM_ERR_USAGE, before any change, if another job has
 * written there. */
int dpm_begin_draft(const char *root, const dpm_lineage *lineage, char draft[DPM_PATH_BYTES]);
/* Make it the newest checkpoint, whose path replaces the draft's. Only the last good one stays
 * beside it. */
int dpm_commit_draft(const char *root, const dpm_lineage *lineage, char draft[DPM_PATH_BYTES]);
/* Remove dpm's own files. The folder stays if it holds others. */
void dpm_discard(const char *folder);

/* ---- seal.c ---- */

enum { DPM_FORMAT_VERSION = 3 };
#define DPM_FORMAT "dpm-checkpoint"

int dpm_write_manifest(const char *folder, yyjson_mut_val *manifest);
/* Give the text of a manifest of this version, from malloc. */
int dpm_read_manifest(const char *folder, const dpm_reviewer *reviewer, dpm_bytes *text);

#endif
