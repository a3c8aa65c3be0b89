/* An old member's part in a handover. It offers the files that it would write for a checkpoint:
 * from memory, to those who have the key, or else in a shared folder. A small part goes along in
 * the parcel instead, which is quicker than a connection or a file.
 *
 * A parcel is a manifest, a NUL, the pace of saves, and the enclosed files. Its `supplies` say
 * where each rank's are. */
#include "base/thread.h"
#include "platform/sockets.h"
#include "store/channel.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    ENCLOSED_BYTES = 1 << 18, /* of all members together */
    STRANGER_SECONDS = 10     /* for a client's first wish */
};

typedef struct client {
    const dpm_supply *supply;
    int socket;
    bool is_near;
    pthread_t thread;
    struct client *next;
} client;

struct dpm_supply {
    dpm_extents extents;
    char folder[DPM_PATH_BYTES]; /* empty unless it has made one */
    char *key;
    struct pollfd listeners[2]; /* for this host, and for others */
    bool has_thread;
    pthread_t thread;
    client *clients;
};

/* ---- Serving ---- */

static bool find_wished(const dpm_extents *extents, const dpm_wish *wish, dpm_view *view)
{
    const dpm_extent *extent = extents->items, *end = extent + extents->count;
    while (extent < end && (extent->offset != wish->offset || !dpm_count_bytes(&extent->view) ||
                            strncmp(extent->file, wish->file, sizeof wish->file) != 0))
        extent++;
    if (extent == end)
        return false;
    *view = extent->view;
    if (wish->axis_count == 0)
        return true;
    dpm_range box[DPM_MOST_AXES];
    bool fits = wish->axis_count == view->axis_count;
    for (int axis = 0; fits && axis < view->axis_count; axis++) {
        dpm_range wanted = wish->box[axis], held = view->box[axis];
        fits = 0 <= wanted.start && wanted.start <= wanted.stop &&
               wanted.stop <= held.stop - held.start;
        if (fits)
            box[axis] = (dpm_range){held.start + wanted.start, held.start + wanted.stop};
    }
    if (fits)
        dpm_narrow(view, box);
    return fits;
}

/* Whatever a client does wrong ends its own connection, and nothing else. */
static void *serve(void *subject)
{
    const client *own = subject;
    dpm_channel channel;
    dpm_wish wish;
    dpm_view view;
    dpm_limit_waits(own->socket, STRANGER_SECONDS);
    int status =
        dpm_open_channel(&channel, own->socket, own->is_near ? NULL : own->supply->key, true);
    while (status == DPM_OK && dpm_read_channel(&channel, &wish, sizeof wish) == DPM_OK &&
           find_wished(&own->supply->extents, &wish, &view)) {
        dpm_limit_waits(own->socket, 0);
        status = dpm_stream_view(&view, DPM_SEND, dpm_write_channel, &channel);
    }
    dpm_close_channel(&channel);
    shutdown(own->socket, SHUT_RDWR);
    return NULL;
}

static void admit(dpm_supply *supply, int socket, bool is_near)
{
    client *made = malloc(sizeof *made);
    if (made)
        *made = (client){
            .supply = supply, .socket = socket, .is_near = is_near, .next = supply->clients};
    if (made && dpm_start_thread(&made->thread, serve, made)) {
        supply->clients = made;
        return;
    }
    free(made);
    close(socket);
}

static void *accept_clients(void *subject)
{
    dpm_supply *supply = subject;
    while (poll(supply->listeners, 2, -1) > 0 && !(supply->listeners[0].revents & POLLHUP)) {
        for (int i = 0; i < 2; i++) {
            struct pollfd listener = supply->listeners[i];
            int socket =
                listener.revents & POLLIN ? accept4(listener.fd, NULL, NULL, SOCK_CLOEXEC) : -1;
            if (socket >= 0)
                admit(supply, socket, i == 0);
        }
    }
    return NULL;
}

void dpm_withdraw_supply(dpm_supply *supply)
{
    if (!supply)
        return;
    if (supply->has_thread) {
        shutdown(supply->listeners[0].fd, SHUT_RDWR);
        pthread_join(supply->thread, NULL);
    }
    for (client *each; (each = supply->clients); free(each)) {
        supply->clients = each->next;
        shutdown(each->socket, SHUT_RDWR);
        pthread_join(each->thread, NULL);
        close(each->socket);
    }
    for (int i = 0; i < 2; i++)
        if (supply->listeners[i].fd >= 0)
            close(supply->listeners[i].fd);
    if (supply->folder[0])
        dpm_discard(supply->folder);
    dpm_free_extents(&supply->extents);
    free(supply->key);
    free(supply);
}

/* ---- Offering ---- */

static int start_serving(dpm_supply *supply, const dpm_way *way, const char *host,
                         yyjson_mut_doc *document, yyjson_mut_val *where)
{
    char name[33], addresses[DPM_ADDRESSES_BYTES] = "";
    int port = 0;
    dpm_make_token(name, sizeof name);
    supply->listeners[0].fd = dpm_listen_nearby(name);
    if (supply->listeners[0].fd < 0)
        return dpm_io_error("a Unix socket");
    if (way->address)
        supply->listeners[1].fd = dpm_listen_towards(way->address, &port, addresses);
    if (way->address && supply->listeners[1].fd < 0)
        return dpm_io_error(way->address);
    bool is_everywhere = way->address && strcmp(way->address, "all") == 0;
    supply->key = strdup(way->key);
    supply->has_thread = supply->key && yyjson_mut_obj_add_strcpy(document, where, "host", host) &&
                         yyjson_mut_obj_add_bool(document, where, "is_everywhere", is_everywhere) &&
                         yyjson_mut_obj_add_strcpy(document, where, "socket", name) &&
                         yyjson_mut_obj_add_strcpy(document, where, "addresses", addresses) &&
                         yyjson_mut_obj_add_int(document, where, "port", port) &&
                         dpm_start_thread(&supply->thread, accept_clients, supply);
    return supply->has_thread ? DPM_OK : dpm_no_memory();
}

/* Its name is new, because NFS remembers for a minute that an earlier one has gone. */
static int make_folder(dpm_supply *supply, const char *parent, yyjson_mut_doc *document,
                       yyjson_mut_val *where)
{
    char name[32];
    dpm_make_token(name, 17);
    memcpy(name + 16, ".data", sizeof ".data");
    if (mkdir(dpm_join(supply->folder, parent, name), 0777) != 0)
        return dpm_io_error(supply->folder);
    return yyjson_mut_obj_add_str(document, where, "folder", supply->folder) ? DPM_OK
                                                                             : dpm_no_memory();
}

/* Put JSON, a NUL and that much room into one block. */
static char *lay_out(const yyjson_mut_val *value, size_t room, dpm_bytes *block)
{
    dpm_bytes text = dpm_spell_json(value);
    char *longer = text.data ? realloc(text.data, text.size + 1 + room) : NULL;
    if (!longer) {
        free(text.data);
        return NULL;
    }
    *block = (dpm_bytes){longer, text.size + 1 + room};
    return longer + text.size + 1;
}

/* It is laid out as a parcel is, with this member's `files` beside where they are. */
static int make_offer(dpm_world *world, dpm_supply *supply, const dpm_way *way, dpm_bytes *offer)
{
    const dpm_extents *extents = &supply->extents;
    bool is_enclosed = extents->bytes <= ENCLOSED_BYTES / (size_t)world->size;
    yyjson_mut_doc *document = yyjson_mut_doc_new(NULL);
    yyjson_mut_val *where = yyjson_mut_obj(document);
    dpm_bytes receipt = {0};
    int status = DPM_OK;
    if (!is_enclosed)
        status = way->folder ? make_folder(supply, way->folder, document, where)
                             : start_serving(supply, way, world->pool->self.host, document, where);
    if (status == DPM_OK)
        status = dpm_write_files(extents, supply->folder[0] ? supply->folder : NULL, false,
                                 world->rank, &receipt);
    char *enclosed = NULL;
    if (status == DPM_OK &&
        dpm_merge_json(document, yyjson_mut_obj_add_obj(document, where, "files"), receipt))
        enclosed = lay_out(where, is_enclosed ? extents->bytes : 0, offer);
    if (enclosed && is_enclosed)
        dpm_pack_extents(extents, enclosed);
    free(receipt.data);
    yyjson_mut_doc_free(document);
    return status == DPM_OK && !enclosed ? dpm_no_memory() : status;
}

static dpm_bytes enclosed_in(dpm_bytes offer)
{
    size_t text_bytes = strlen(offer.data) + 1;
    return (dpm_bytes){(char *)offer.data + text_bytes, offer.size - text_bytes};
}

static int make_parcel(const dpm_world *world, yyjson_mut_doc *manifest, const dpm_bytes *offers,
                       dpm_bytes *parcel)
{
    int size = world->size;
    yyjson_mut_val *root = yyjson_mut_doc_get_root(manifest);
    yyjson_mut_val *files = yyjson_mut_obj_add_obj(manifest, root, "files");
    yyjson_mut_val *supplies = yyjson_mut_obj_add_arr(manifest, root, "supplies");
    dpm_save_pace saves = dpm_export_pace(world);
    size_t enclosed_bytes = sizeof saves;
    for (const dpm_bytes *offer = offers; offer < offers + size; offer++) {
        yyjson_mut_val *where = yyjson_mut_arr_add_obj(manifest, supplies);
        if (!dpm_merge_json(manifest, where, (dpm_bytes){offer->data, strlen(offer->data)}) ||
            !yyjson_mut_obj_add_uint(manifest, where, "enclosed_at", enclosed_bytes))
            return dpm_no_memory();
        yyjson_mut_obj_iter own =
            yyjson_mut_obj_iter_with(yyjson_mut_obj_remove_key(where, "files"));
        for (yyjson_mut_val *name; (name = yyjson_mut_obj_iter_next(&own));)
            if (!yyjson_mut_obj_add(
                    files, yyjson_mut_val_mut_copy(manifest, name),
                    yyjson_mut_val_mut_copy(manifest, yyjson_mut_obj_iter_get_val(name))))
                return dpm_no_memory();
        enclosed_bytes += enclosed_in(*offer).size;
    }
    char *place = lay_out(root, enclosed_bytes, parcel);
    place = place ? mempcpy(place, &saves, sizeof saves) : NULL;
    for (int rank = 0; place && rank < size; rank++)
        place = mempcpy(place, enclosed_in(offers[rank]).data, enclosed_in(offers[rank]).size);
    return place ? DPM_OK : dpm_no_memory();
}

int dpm_offer_store(dpm_world *world, const dpm_store *store, const dpm_way *way, dpm_supply **made,
                    dpm_bytes *parcel)
{
    dpm_supply *supply = *made = calloc(1, sizeof *supply);
    if (!supply)
        return dpm_no_memory();
    supply->listeners[0] = supply->listeners[1] = (struct pollfd){-1, POLLIN, 0};
    yyjson_mut_doc *manifest = NULL;
    dpm_bytes offer = {0}, *offers = NULL;
    int status = dpm_describe_store(world, store, &manifest);
    if (status != DPM_ERR_LOST && status != DPM_ERR_MPI) {
        status = status == DPM_OK ? dpm_list_extents(store, &supply->extents) : status;
        status = status == DPM_OK ? make_offer(world, supply, way, &offer) : status;
        status = dpm_agree(world, "resize(offered)", 0, status, 0);
    }
    status = status == DPM_OK ? dpm_gather_bytes(world->inner, offer, &offers) : status;
    if (status == DPM_OK && offers)
        status = make_parcel(world, manifest, offers, parcel);
    if (status != DPM_OK) {
        dpm_withdraw_supply(supply);
        *made = NULL;
    }
    free(offers);
    free(offer.data);
    yyjson_mut_doc_free(manifest);
    return status;
}
