/* A successor's part in a handover: it reads the old members' files as it would a checkpoint, from
 * wherever supply.c has put them. */
#include "platform/sockets.h"
#include "store/channel.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const double connect_seconds = 10;

typedef struct {
    yyjson_val *where;
    bool is_connected;
    dpm_channel channel;
} supplier;

typedef struct {
    char *enclosed;
    const char *key, *host;
    supplier *suppliers; /* by old rank */
    dpm_file_reader reader;
} fetcher;

static const char *text_of(const supplier *from, const char *key)
{
    return yyjson_get_str(yyjson_obj_get(from->where, key));
}

static int connect_to(const fetcher *own, supplier *from)
{
    const char *host = text_of(from, "host");
    int port = yyjson_get_int(yyjson_obj_get(from->where, "port"));
    bool is_everywhere = yyjson_is_true(yyjson_obj_get(from->where, "is_everywhere"));
    errno = EHOSTUNREACH;
    int socket =
        strcmp(host, own->host) == 0 ? dpm_connect_nearby(text_of(from, "socket"), true) : -1;
    bool is_near = socket >= 0;
    if (!is_near && port)
        socket = dpm_connect_to(is_everywhere ? host : NULL, text_of(from, "addresses"), port,
                                connect_seconds);
    if (socket < 0)
        return dpm_fail(DPM_ERR_IO, "cannot reach the job on %s: %s", host, strerror(errno));
    from->is_connected = true;
    return dpm_open_channel(&from->channel, socket, is_near ? NULL : own->key, false);
}

static int fetch_items(void *subject, const dpm_file *file, uint64_t offset,
                       const dpm_range *stored, const dpm_view *target)
{
    fetcher *own = subject;
    supplier *from = &own->suppliers[file->rank];
    const char *folder = text_of(from, "folder");
    if (folder) {
        own->reader.folder = folder;
        return dpm_read_items(&own->reader, file, offset, stored, target);
    }
    if (!text_of(from, "host")) {
        dpm_view source;
        char *start = own->enclosed + yyjson_get_uint(yyjson_obj_get(from->where, "enclosed_at"));
        dpm_make_view(&source, start + file->before + offset, target->item_bytes,
                      target->axis_count, stored, NULL);
        dpm_narrow(&source, target->box);
        dpm_copy_view(&source, target);
        return DPM_OK;
    }
    if (!from->is_connected)
        DPM_TRY(connect_to(own, from));
    dpm_wish wish = {.offset = offset};
    snprintf(wish.file, sizeof wish.file, "%s", file->name);
    if (memcmp(stored, target->box, (size_t)target->axis_count * sizeof *stored) != 0)
        wish.axis_count = target->axis_count;
    for (int axis = 0; axis < wish.axis_count; axis++)
        wish.box[axis] = (dpm_range){target->box[axis].start - stored[axis].start,
                                     target->box[axis].stop - stored[axis].start};
    DPM_TRY(dpm_write_channel(&from->channel, &wish, sizeof wish));
    return dpm_stream_view(target, DPM_RECEIVE, dpm_read_channel, &from->channel);
}

static int fetch_planned(fetcher *own, const dpm_reading *reading, dpm_store *store)
{
    own->suppliers = calloc((size_t)reading->size, sizeof *own->suppliers);
    if (!own->suppliers)
        return dpm_no_memory();
    yyjson_arr_iter each =
        yyjson_arr_iter_with(yyjson_obj_get(yyjson_doc_get_root(reading->manifest), "supplies"));
    for (int rank = 0; rank < reading->size; rank++)
        own->suppliers[rank].where = yyjson_arr_iter_next(&each);
    int status = dpm_close_reader(&own->reader, dpm_read_planned(reading, store, fetch_items, own));
    for (supplier *from = own->suppliers; from < own->suppliers + reading->size; from++) {
        if (from->is_connected)
            close(from->channel.socket);
        dpm_close_channel(&from->channel);
    }
    free(own->suppliers);
    return status;
}

int dpm_fetch_store(dpm_world *world, dpm_bytes parcel, const char *key, dpm_store *store,
                    uint64_t *bytes)
{
    dpm_bytes manifest = {parcel.data, strnlen(parcel.data, parcel.size)};
    fetcher own = {.enclosed = (char *)parcel.data + manifest.size + 1,
                   .key = key,
                   .host = world->pool->self.host};
    dpm_reading reading = {0};
    dpm_save_pace saves;
    memcpy(&saves, own.enclosed, sizeof saves);
    dpm_import_pace(world, saves);
    store->rank = world->rank;
    int status = dpm_plan_reading(manifest, world->size, store, &reading);
    status = status == DPM_OK ? fetch_planned(&own, &reading, store) : status;
    *bytes = reading.bytes;
    dpm_free_reading(&reading);
    DPM_TRY(dpm_agree(world, "resume()", 0, status, 0));
    return dpm_fill_halos(world, store);
}
