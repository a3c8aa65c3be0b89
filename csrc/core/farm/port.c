#include "farm/port.h"

#include "base/error.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    READ_BYTES = 1 << 16,
    TURN_BYTES = 1 << 22, /* that one peer may send before the others are heard */
    HUGE_PAGE_BYTES = 1 << 21,
    FRAMES_AT_ONCE = 128,
};

size_t dpm_frame_bytes(const dpm_frame *frame)
{
    const dpm_header *header = &frame->header;
    return sizeof *header + header->need_count * sizeof *frame->needs + header->payload_bytes;
}

static dpm_frame *make_frame(dpm_header header)
{
    dpm_frame start = {1, header};
    size_t bytes = offsetof(dpm_frame, header) + dpm_frame_bytes(&start);
    void *memory = NULL;
    if (bytes < HUGE_PAGE_BYTES)
        memory = malloc(bytes);
    else if (posix_memalign(&memory, HUGE_PAGE_BYTES, bytes) == 0)
        madvise(memory, bytes, MADV_HUGEPAGE); /* or page faults take longer than the copying */
    return memory ? memcpy(memory, &start, sizeof start) : NULL;
}

void dpm_frame_release(dpm_frame *frame)
{
    if (frame && --frame->holders == 0)
        free(frame);
}

static int watch(dpm_port *port, int operation)
{
    struct epoll_event event = {EPOLLIN | (port->awaits_room ? EPOLLOUT : 0), {.ptr = port}};
    return epoll_ctl(port->poller, operation, port->socket, &event);
}

int dpm_port_open(dpm_port *port, int socket, int poller)
{
    *port = (dpm_port){.socket = socket, .poller = poller};
    if (watch(port, EPOLL_CTL_ADD) == 0)
        return DPM_OK;
    dpm_set_message("cannot watch another socket: %s", strerror(errno));
    dpm_port_close(port);
    return DPM_ERR_MEMORY;
}

static dpm_frame **queued(const dpm_port *port, size_t position)
{
    return &port->leaving[(port->first + position) & (port->ring_size - 1)];
}

static void drop_first(dpm_port *port)
{
    dpm_frame_release(*queued(port, 0));
    port->first++;
    port->count--;
    port->sent_bytes = 0;
}

void dpm_port_close(dpm_port *port)
{
    if (port->is_closed)
        return;
    watch(port, EPOLL_CTL_DEL);
    close(port->socket);
    while (port->count)
        drop_first(port);
    free((void *)port->leaving);
    dpm_frame_release(port->arriving);
    *port = (dpm_port){.socket = -1, .is_closed = true};
}

/* Where the next bytes belong, and how many are missing there. */
static char *gap(dpm_port *port, size_t *bytes)
{
    dpm_frame *frame = port->arriving;
    *bytes = (frame ? dpm_frame_bytes(frame) : sizeof(dpm_header)) - port->arrived_bytes;
    char *start = frame ? (char *)frame + offsetof(dpm_frame, header) : NULL;
    return (start ? start : (char *)&port->arriving_header) + port->arrived_bytes;
}

static int note_arrival(dpm_port *port, size_t bytes, dpm_hearer *hear, void *listener)
{
    port->arrived_bytes += bytes;
    if (!port->arriving && port->arrived_bytes == sizeof(dpm_header)) {
        port->arriving = make_frame(port->arriving_header);
        if (!port->arriving)
            return dpm_fail(DPM_ERR_MEMORY, "no memory for a task or a result of %zu bytes",
                            (size_t)port->arriving_header.payload_bytes);
    }
    dpm_frame *frame = port->arriving;
    if (!frame || port->arrived_bytes < dpm_frame_bytes(frame))
        return DPM_OK;
    port->arriving = NULL;
    port->arrived_bytes = 0;
    return hear(listener, port, frame);
}

static int share_out(dpm_port *port, const char *data, size_t size, dpm_hearer *hear,
                     void *listener)
{
    for (size_t used = 0, bytes; used < size; used += bytes) {
        char *target = gap(port, &bytes);
        bytes = bytes < size - used ? bytes : size - used;
        memcpy(target, data + used, bytes);
        DPM_TRY(note_arrival(port, bytes, hear, listener));
    }
    return DPM_OK;
}

int dpm_port_read(dpm_port *port, bool drain, dpm_hearer *hear, void *listener, bool *has_ended)
{
    char small[READ_BYTES];
    for (size_t total = 0; drain || total < TURN_BYTES;) {
        size_t missing;
        char *target = gap(port, &missing);
        bool is_direct = missing >= sizeof small;
        ssize_t got = recv(port->socket, is_direct ? target : small,
                           is_direct ? missing : sizeof small, MSG_DONTWAIT);
        if (got <= 0) {
            *has_ended = got == 0 || (errno != EAGAIN && errno != EINTR);
            break;
        }
        total += (size_t)got;
        DPM_TRY(is_direct ? note_arrival(port, (size_t)got, hear, listener)
                          : share_out(port, small, (size_t)got, hear, listener));
        if (!drain && (size_t)got < sizeof small)
            break;
    }
    return DPM_OK;
}

int dpm_port_queue(dpm_port *port, dpm_frame *frame)
{
    if (port->is_closed)
        return DPM_OK;
    if (port->count == port->ring_size) {
        size_t size = port->ring_size ? 2 * port->ring_size : 4;
        dpm_frame **ring = (dpm_frame **)malloc(size * sizeof(dpm_frame *));
        if (!ring)
            return dpm_no_memory();
        for (size_t i = 0; i < port->count; i++)
            ring[i] = *queued(port, i);
        free((void *)port->leaving);
        port->leaving = ring;
        port->ring_size = size;
        port->first = 0;
    }
    frame->holders++;
    *queued(port, port->count++) = frame;
    return DPM_OK;
}

int dpm_port_queue_header(dpm_port *port, dpm_frame_kind kind, uint64_t number, uint32_t detail)
{
    dpm_frame *frame = make_frame((dpm_header){.kind = kind, .detail = detail, .number = number});
    int status = frame ? dpm_port_queue(port, frame) : dpm_no_memory();
    dpm_frame_release(frame);
    return status; /* NOLINT(clang-analyzer-unix.Malloc): the ring now holds the frame */
}

/* Return whether the socket took anything. A peer that has gone is noticed on reading. */
static bool send_some(dpm_port *port)
{
    struct iovec parts[FRAMES_AT_ONCE];
    size_t count = port->count < FRAMES_AT_ONCE ? port->count : FRAMES_AT_ONCE;
    for (size_t i = 0; i < count; i++) {
        dpm_frame *frame = *queued(port, i);
        size_t skipped = i == 0 ? port->sent_bytes : 0;
        parts[i].iov_base = (char *)frame + offsetof(dpm_frame, header) + skipped;
        parts[i].iov_len = dpm_frame_bytes(frame) - skipped;
    }
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t sent = sendmsg(port->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    size_t rest = sent > 0 ? (size_t)sent : 0;
    for (size_t i = 0; i < count && rest >= parts[i].iov_len; i++) {
        rest -= parts[i].iov_len;
        drop_first(port);
    }
    port->sent_bytes += rest;
    return sent > 0 && rest == 0;
}

void dpm_port_flush(dpm_port *port)
{
    while (port->count && send_some(port))
        ;
    if (port->awaits_room != (port->count > 0)) {
        port->awaits_room = port->count > 0;
        watch(port, EPOLL_CTL_MOD);
    }
}
