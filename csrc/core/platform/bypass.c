#include "platform/bypass.h"

#include "platform/imports.h"
#include "platform/library.h"
#include "platform/pairing.h"
#include "platform/ring.h"
#include "platform/site.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

/* As in libevent's stable ABI, whose headers not every Open MPI installs. */
enum { ON_READ = 0x02 | 0x10, ON_WRITE = 0x04 | 0x10 }; /* with EV_PERSIST */
typedef void event_handler(int, short, void *);
static struct {
    int (*assign)(void *, void *, int, short, event_handler *, void *);
    int (*add)(void *, const void *);
    int (*remove)(void *);
    int (*descriptor_of)(const void *);
} libevent;

/* A peer with dpm tries to pair before each of its writes, so one that has been heard this often
 * never will. */
enum { MOST_DESCRIPTORS = 1 << 16, MOST_READS_UNPAIRED = 64, MOST_PARTS = 16 };

typedef struct {
    /* Set before the ring's first record: 1 more than the bytes that went through the socket. */
    _Atomic uint64_t switch_mark;
    atomic_bool has_reader;
    dpm_ring ring;
} direction;

typedef struct {
    void *event;
    event_handler *handler;
} watch;

/* There is one for each number of a descriptor, and neither it nor its range of addresses is ever
 * freed, so a thread may look at one that another is closing. The transport's own locks admit one
 * reader and one writer at a time. */
typedef struct connection {
    struct connection *next;
    direction *directions; /* two */
    int socket;
    void *endpoint;
    watch reading, writing;
    atomic_bool is_open, is_pairing, is_paired, wants_to_write, writes_to_ring;
    bool reads_from_ring;
    pthread_mutex_t pairing_lock;
    dpm_pairing pairing;
    int unpaired_reads;
    direction *in, *out;
    uint64_t received_bytes, sent_bytes; /* through the socket */
    dpm_ring_reader reader;
    dpm_ring_writer writer;
} connection;

static connection *_Atomic by_descriptor[MOST_DESCRIPTORS];
static connection *_Atomic all_connections;
static atomic_bool has_socket_activity, has_moved_bytes;
static bool may_offer;
static _Thread_local bool is_serving;

bool dpm_is_progress_base(const void *base)
{
    static void *const *_Atomic progress_base;
    if (!progress_base)
        progress_base = (void *const *)dpm_mpi_symbol("opal_sync_event_base");
    return progress_base && base == *progress_base;
}

static connection *find_open(int socket)
{
    connection *found = socket >= 0 && socket < MOST_DESCRIPTORS ? by_descriptor[socket] : NULL;
    return found && found->is_open ? found : NULL;
}

static void *map_privately(void *place)
{
    return mmap(place, 2 * sizeof(direction), PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0), -1, 0);
}

static connection *find_or_make(int socket)
{
    if (socket < 0 || socket >= MOST_DESCRIPTORS)
        return NULL;
    if (by_descriptor[socket])
        return by_descriptor[socket];
    connection *made = calloc(1, sizeof *made);
    if (made)
        made->directions = map_privately(NULL);
    if (!made || made->directions == MAP_FAILED) {
        free(made);
        return NULL;
    }
    made->socket = socket;
    pthread_mutex_init(&made->pairing_lock, NULL);
    made->next = all_connections;
    while (!atomic_compare_exchange_weak(&all_connections, &made->next, made))
        continue;
    return by_descriptor[socket] = made;
}

static void close_connection(connection *self)
{
    pthread_mutex_lock(&self->pairing_lock);
    if (self->is_open)
        dpm_end_pairing(&self->pairing);
    self->is_open = self->is_pairing = false;
    if (atomic_exchange(&self->is_paired, false))
        map_privately(self->directions);
    pthread_mutex_unlock(&self->pairing_lock);
}

/* With the lock held. */
static void pair(connection *self)
{
    if (self->is_pairing && dpm_advance_pairing(&self->pairing, self->socket, self->directions,
                                                2 * sizeof(direction))) {
        self->in = &self->directions[self->pairing.is_second];
        self->out = &self->directions[!self->pairing.is_second];
        self->reader = (dpm_ring_reader){.ring = &self->in->ring, .writer = self->pairing.peer};
        self->writer = (dpm_ring_writer){.ring = &self->out->ring, .may_offer = may_offer};
        self->is_paired = true;
        self->in->has_reader = true;
    }
    if (self->unpaired_reads > MOST_READS_UNPAIRED)
        dpm_end_pairing(&self->pairing);
    self->is_pairing = !self->pairing.is_over;
}

/* The transport assigns a new connection's event for reading, and then that for writing. */
static int diverted_assign(void *event, void *base, int socket, short kind, event_handler *handler,
                           void *endpoint)
{
    connection *self = dpm_is_progress_base(base) && (kind == ON_READ || kind == ON_WRITE)
                           ? find_or_make(socket)
                           : NULL;
    if (self && kind == ON_READ) {
        close_connection(self);
        self->reading = (watch){event, handler};
        self->endpoint = endpoint;
    } else if (self && !self->is_open && self->endpoint == endpoint) {
        self->writing = (watch){event, handler};
        self->pairing = DPM_NEW_PAIRING;
        self->received_bytes = self->sent_bytes = 0;
        self->unpaired_reads = 0;
        self->wants_to_write = self->writes_to_ring = self->reads_from_ring = false;
        self->is_open = self->is_pairing = true;
    }
    return libevent.assign(event, base, socket, kind, handler, endpoint);
}

static int diverted_add(void *event, const void *timeout)
{
    connection *self = find_open(libevent.descriptor_of(event));
    if (self && event == self->writing.event) {
        self->wants_to_write = true;
        if (self->writes_to_ring)
            return 0;
    }
    has_socket_activity = true;
    return libevent.add(event, timeout);
}

/* The transport stops reading only to close. */
static int diverted_remove(void *event)
{
    int status = libevent.remove(event);
    connection *self = find_open(libevent.descriptor_of(event));
    if (self && event == self->writing.event)
        self->wants_to_write = false;
    else if (self && event == self->reading.event)
        close_connection(self);
    return status;
}

static ssize_t moved(size_t bytes)
{
    if (!bytes) {
        errno = EAGAIN;
        return -1;
    }
    atomic_store_explicit(&has_moved_bytes, true, memory_order_relaxed);
    return (ssize_t)bytes;
}

static ssize_t diverted_writev(int socket, const struct iovec *parts, int count)
{
    connection *self = find_open(socket);
    if (self && !self->writes_to_ring) {
        if (self->is_pairing) {
            pthread_mutex_lock(&self->pairing_lock);
            pair(self);
            pthread_mutex_unlock(&self->pairing_lock);
        }
        if (self->is_paired && self->out->has_reader) {
            self->out->switch_mark = self->sent_bytes + 1;
            self->writes_to_ring = true;
        }
    }
    if (self && self->writes_to_ring)
        return moved(dpm_ring_write(&self->writer, parts, count));
    has_socket_activity = true;
    ssize_t sent = writev(socket, parts, count);
    if (self && sent > 0)
        self->sent_bytes += (uint64_t)sent;
    return sent;
}

static ssize_t read_socket(connection *self, const struct iovec *parts, int count, uint64_t bytes)
{
    struct iovec cut[MOST_PARTS];
    int used = 0;
    for (; used < count && used < MOST_PARTS && bytes; used++) {
        cut[used] = parts[used];
        if (cut[used].iov_len > bytes)
            cut[used].iov_len = bytes;
        bytes -= cut[used].iov_len;
    }
    has_socket_activity = true;
    ssize_t received = readv(self->socket, cut, used);
    if (received > 0)
        self->received_bytes += (uint64_t)received;
    return received;
}

/* The stream is the socket's bytes up to the mark, then the ring's, and then what the peer puts
 * into the socket as it closes. So the socket is looked at first: whatever it has by then was sent
 * after all that the mark and the ring show next, or before the mark. */
static ssize_t read_paired(connection *self, const struct iovec *parts, int count)
{
    int waiting = 0;
    bool is_ready = poll(&(struct pollfd){.fd = self->socket, .events = POLLIN}, 1, 0) > 0;
    if (is_ready)
        ioctl(self->socket, FIONREAD, &waiting);
    uint64_t mark = self->in->switch_mark, most = waiting > 0 ? (uint64_t)waiting : 1;
    if (mark == self->received_bytes + 1) {
        self->reads_from_ring = true;
        if (dpm_ring_has_bytes(&self->reader))
            return moved(dpm_ring_read(&self->reader, parts, count));
    } else if (mark > self->received_bytes && mark - 1 - self->received_bytes < most) {
        most = mark - 1 - self->received_bytes;
    }
    return is_ready ? read_socket(self, parts, count, most) : moved(0);
}

static ssize_t diverted_readv(int socket, const struct iovec *parts, int count)
{
    connection *self = find_open(socket);
    if (!self) {
        has_socket_activity = true;
        return readv(socket, parts, count);
    }
    if (self->reads_from_ring && is_serving)
        return moved(dpm_ring_read(&self->reader, parts, count));
    pthread_mutex_lock(&self->pairing_lock); /* or the writer's thread could pair in between */
    self->unpaired_reads += self->is_pairing;
    pair(self);
    ssize_t received = self->is_paired ? read_paired(self, parts, count)
                                       : read_socket(self, parts, count, UINT64_MAX);
    pthread_mutex_unlock(&self->pairing_lock);
    return received;
}

bool dpm_serve_rings(void)
{
    atomic_store_explicit(&has_moved_bytes, false, memory_order_relaxed);
    for (connection *self = all_connections; self; self = self->next) {
        if (self->is_paired && dpm_ring_has_bytes(&self->reader)) {
            is_serving = true;
            self->reading.handler(self->socket, ON_READ, self->endpoint);
            is_serving = false;
        }
        if (self->wants_to_write && self->writes_to_ring && self->is_paired)
            self->writing.handler(self->socket, ON_WRITE, self->endpoint);
    }
    return atomic_load_explicit(&has_moved_bytes, memory_order_relaxed);
}

bool dpm_take_socket_activity(void)
{
    return has_socket_activity && atomic_exchange(&has_socket_activity, false);
}

static bool divert_in(const char *library)
{
    /* No connection is followed until the last of these is in place. */
    static const struct {
        const char *name;
        dpm_function *replacement;
    } calls[] = {{"readv", (dpm_function *)diverted_readv},
                 {"writev", (dpm_function *)diverted_writev},
                 {"event_del", (dpm_function *)diverted_remove},
                 {"event_add", (dpm_function *)diverted_add},
                 {"event_assign", (dpm_function *)diverted_assign}};
    enum { COUNT = sizeof calls / sizeof *calls };
    bool is_possible = true;
    for (int i = 0; i < COUNT; i++)
        is_possible = is_possible && dpm_can_divert(library, calls[i].name);
    for (int i = 0; i < COUNT; i++)
        is_possible = is_possible && dpm_divert(library, calls[i].name, calls[i].replacement);
    return is_possible;
}

/* Some sites keep processes from reading each other's memory. */
static bool allows_single_copy(void)
{
    if (DPM_OPEN_MPI_MAJOR >= 5)
        return dpm_allows_component("smsc", "cma", NULL);
    dpm_site_setting choice = dpm_find_mpi_setting("btl_vader_single_copy_mechanism");
    return !choice.is_set || strcmp(choice.value, "cma") == 0;
}

bool dpm_bypass_tcp(void)
{
    static bool has_asked;
    if (!has_asked)
        may_offer = allows_single_copy();
    has_asked = true;
    *(void **)&libevent.assign = dpm_mpi_symbol("event_assign");
    *(void **)&libevent.add = dpm_mpi_symbol("event_add");
    *(void **)&libevent.remove = dpm_mpi_symbol("event_del");
    *(void **)&libevent.descriptor_of = dpm_mpi_symbol("event_get_fd");
    return libevent.assign && libevent.add && libevent.remove && libevent.descriptor_of &&
           (divert_in("/mca_btl_tcp.") || divert_in("/libopen-pal"));
}
