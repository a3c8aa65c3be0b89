#include "link/link.h"

#include "base/error.h"
#include "base/thread.h"
#include "base/wait.h"
#include "farm/stream.h"

#include <endian.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static const double interrupt_seconds = 50e-3; /* between two looks for a signal */
static const char hung_up[] = "the job's supervisor has ended";

typedef struct arrival {
    struct arrival *next;
    dpm_frame frame;
} arrival;

struct dpm_link {
    pid_t pid; /* a fork has neither the thread nor sound locks */
    int writes;
    _Atomic uint64_t last_id;
    pthread_t reader;
    bool has_reader;
    pthread_mutex_t sending, lock; /* the second guards the next three */
    pthread_cond_t news;
    arrival *arrivals;
    char ending[200]; /* why no more will come */
    dpm_stream reads;
};

static int read_frame(dpm_stream *stream, dpm_frame *frame)
{
    uint32_t length = 0;
    uint64_t size = 0;
    if (!dpm_stream_read(stream, &length, sizeof length) ||
        (length == UINT32_MAX && !dpm_stream_read(stream, &size, sizeof size)))
        return dpm_fail(DPM_ERR_LOST, hung_up);
    size = length == UINT32_MAX ? be64toh(size) : be32toh(length);
    if (size > DPM_MOST_FRAME_BYTES)
        return dpm_fail(DPM_ERR_DAMAGED, "a frame has more than %d GiB",
                        (int)(DPM_MOST_FRAME_BYTES >> 30));
    frame->whole = (dpm_bytes){malloc(size + 1), size};
    if (!frame->whole.data)
        return dpm_no_memory();
    return dpm_stream_read(stream, frame->whole.data, size) ? dpm_parse_frame(frame)
                                                            : dpm_fail(DPM_ERR_LOST, hung_up);
}

/* The place of the oldest with that id, or else the end of the list. */
static arrival **find(dpm_link *link, uint64_t id)
{
    arrival **place = &link->arrivals;
    while (*place && (*place)->frame.id != id)
        place = &(*place)->next;
    return place;
}

static dpm_frame take(arrival **place)
{
    arrival *taken = *place;
    dpm_frame frame = taken->frame;
    *place = taken->next;
    free(taken);
    return frame;
}

static void keep(dpm_link *link, arrival *come)
{
    arrival **place = find(link, DPM_REQUESTS);
    if (*place && come->frame.id == DPM_REQUESTS)
        free(take(place).whole.data);
    while (*place)
        place = &(*place)->next;
    *place = come;
}

static void *read_frames(void *subject)
{
    dpm_link *link = subject;
    for (int status = DPM_OK; status == DPM_OK;) {
        dpm_frame frame = {0};
        status = read_frame(&link->reads, &frame);
        arrival *come = status == DPM_OK ? malloc(sizeof *come) : NULL;
        pthread_mutex_lock(&link->lock);
        if (come) {
            *come = (arrival){.frame = frame};
            keep(link, come);
        } else {
            status = status == DPM_OK ? dpm_no_memory() : status;
            snprintf(link->ending, sizeof link->ending, "%s", dpm_error_message());
            free(frame.whole.data);
        }
        pthread_cond_broadcast(&link->news);
        pthread_mutex_unlock(&link->lock);
    }
    shutdown(link->reads.socket, SHUT_RD); /* or the supervisor might wait to send the rest */
    return NULL;
}

int dpm_open_link(int reads, int writes, dpm_link **made)
{
    dpm_link *link = *made = calloc(1, sizeof *link);
    if (!link)
        return dpm_no_memory();
    link->pid = getpid();
    link->last_id = DPM_FIRST_FREE_ID;
    link->reads.socket = fcntl(reads, F_DUPFD_CLOEXEC, 0);
    link->writes = writes == reads ? link->reads.socket : fcntl(writes, F_DUPFD_CLOEXEC, 0);
    pthread_mutex_init(&link->sending, NULL);
    pthread_mutex_init(&link->lock, NULL);
    pthread_condattr_t steady;
    pthread_condattr_init(&steady);
    pthread_condattr_setclock(&steady, CLOCK_MONOTONIC);
    pthread_cond_init(&link->news, &steady);
    pthread_condattr_destroy(&steady);
    link->has_reader = link->reads.socket >= 0 && link->writes >= 0 &&
                       dpm_start_thread(&link->reader, read_frames, link);
    if (link->has_reader)
        return DPM_OK;
    dpm_free_link(link);
    *made = NULL;
    return dpm_fail(DPM_ERR_IO, "there is no descriptor or thread left for a link");
}

static void close_sockets(dpm_link *link)
{
    if (link->writes >= 0 && link->writes != link->reads.socket)
        close(link->writes);
    if (link->reads.socket >= 0)
        close(link->reads.socket);
    link->writes = link->reads.socket = -1;
}

void dpm_hang_up(dpm_link *link)
{
    if (link->pid != getpid()) {
        close_sockets(link);
    } else if (link->has_reader) {
        shutdown(link->reads.socket, SHUT_RDWR);
        shutdown(link->writes, SHUT_RDWR);
    }
}

void dpm_free_link(dpm_link *link)
{
    if (!link)
        return;
    dpm_hang_up(link);
    if (link->pid != getpid())
        return;
    if (link->has_reader)
        pthread_join(link->reader, NULL);
    close_sockets(link);
    while (link->arrivals)
        free(take(&link->arrivals).whole.data);
    pthread_cond_destroy(&link->news);
    free(link);
}

static int require_own(const dpm_link *link)
{
    return link->pid == getpid() ? DPM_OK
                                 : dpm_fail(DPM_ERR_USAGE, "a fork cannot speak for the job");
}

int dpm_send_frame(dpm_link *link, dpm_bytes head, dpm_bytes data)
{
    DPM_TRY(require_own(link));
    if (!head.data)
        return dpm_no_memory();
    uint64_t size = head.size + data.size, long_length = htobe64(size);
    bool is_long = size > INT32_MAX;
    uint32_t length = is_long ? UINT32_MAX : htobe32((uint32_t)size);
    struct iovec parts[] = {{&length, sizeof length},
                            {&long_length, is_long ? sizeof long_length : 0},
                            {head.data, head.size},
                            {data.data, data.size}};
    pthread_mutex_lock(&link->sending);
    bool is_sent = dpm_stream_send(link->writes, parts, sizeof parts / sizeof *parts, true);
    pthread_mutex_unlock(&link->sending);
    return is_sent ? DPM_OK : dpm_fail(DPM_ERR_LOST, hung_up);
}

bool dpm_has_room(dpm_link *link)
{
    return poll(&(struct pollfd){link->writes, POLLOUT, 0}, 1, 0) > 0;
}

static int send_new(dpm_link *link, uint64_t id, const char *topic, const char *json,
                    dpm_bytes data)
{
    dpm_bytes head = dpm_begin_frame(id, topic, json);
    int status = dpm_send_frame(link, head, data);
    free(head.data);
    return status;
}

int dpm_tell(dpm_link *link, const char *topic, const char *json)
{
    return send_new(link, DPM_UNASKED, topic, json, (dpm_bytes){0});
}

/* `until` is by dpm_seconds, or infinite. */
static int take_by(dpm_link *link, uint64_t id, double until, dpm_frame *frame)
{
    pthread_mutex_lock(&link->lock);
    while (!*find(link, id) && !link->ending[0] && dpm_seconds() < until) {
        if (isinf(until))
            pthread_cond_wait(&link->news, &link->lock);
        else
            pthread_cond_timedwait(&link->news, &link->lock,
                                   &(struct timespec){(time_t)until, (long)(fmod(until, 1) * 1e9)});
    }
    arrival **place = find(link, id);
    int status = DPM_OK;
    if (*place)
        *frame = take(place);
    else
        status = link->ending[0] ? dpm_fail(DPM_ERR_LOST, "%s", link->ending) : DPM_ERR_TIMEOUT;
    pthread_mutex_unlock(&link->lock);
    return status;
}

int dpm_await_frame(dpm_link *link, uint64_t id, double seconds, bool is_interruptible,
                    dpm_frame *frame)
{
    *frame = (dpm_frame){0};
    DPM_TRY(require_own(link));
    double deadline = seconds < 0 ? INFINITY : dpm_seconds() + seconds;
    for (;;) {
        double look_at = is_interruptible ? dpm_seconds() + interrupt_seconds : INFINITY;
        int status = take_by(link, id, fmin(look_at, deadline), frame);
        if (status != DPM_ERR_TIMEOUT)
            return status;
        if (look_at >= deadline)
            return dpm_fail(status, "the job's supervisor did not answer within %g s", seconds);
        DPM_TRY(dpm_check_interrupt());
    }
}

uint64_t dpm_new_id(dpm_link *link)
{
    return atomic_fetch_add(&link->last_id, 1);
}

int dpm_ask(dpm_link *link, const char *topic, const char *json, dpm_bytes data, double seconds,
            dpm_frame *answer)
{
    uint64_t id = dpm_new_id(link);
    *answer = (dpm_frame){0};
    DPM_TRY(send_new(link, id, topic, json, data));
    return dpm_await_frame(link, id, seconds, true, answer);
}
