#include "farm/dispatcher.h"

#include "base/error.h"
#include "base/wait.h"
#include "farm/index.h"
#include "farm/port.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <unistd.h>

enum {
    AHEAD_MICROSECONDS = 1000, /* of work that a worker is sent ahead */
    MOST_AHEAD = 64,
    /* What is sent ahead must fit into the socket of a worker that is not reading. */
    AHEAD_BYTES = 1 << 15,
    EVENTS_AT_ONCE = 256,
};

typedef struct {
    dpm_indexed entry;
    dpm_frame *frame;
} definition;

typedef struct task {
    dpm_indexed entry;
    dpm_frame *frame;
    TAILQ_ENTRY(task) place; /* in the queue, or among its worker's tasks */
    struct worker *worker;
    dpm_frame *appending; /* its worker's latest word of that */
    uint32_t deaths;
} task;
TAILQ_HEAD(task_list, task);

typedef struct worker {
    dpm_indexed entry;
    dpm_port port;
    struct task_list tasks;
    size_t task_count, task_bytes, depth; /* the last is how many it may hold */
    size_t tasks_left;                    /* before it is hung up on, or 0 for no limit */
    dpm_index definitions;                /* bare entries, of those that it has */
    TAILQ_ENTRY(worker) place;
    bool is_paused, is_spent, is_listed_as_idle;
    double idle_since;
} worker;

struct dpm_dispatcher {
    int poller;
    dpm_port from_caller, to_caller;
    dpm_index tasks, definitions, workers;
    struct task_list queue;
    size_t waiting_count;
    TAILQ_HEAD(worker_list, worker) idle; /* the latest first, so that the rest stay idle */
    dpm_header question;                  /* the caller's, if it has a number */
    bool has_news;
};

static void free_definition(void *record)
{
    if (record)
        dpm_frame_release(((definition *)record)->frame);
    free(record);
}

static void free_task(void *record)
{
    dpm_frame_release(((task *)record)->frame);
    dpm_frame_release(((task *)record)->appending);
    free(record);
}

static void free_worker(void *record)
{
    worker *w = record;
    dpm_port_close(&w->port);
    dpm_index_clear(&w->definitions, free);
    free(w);
}

static worker *worker_of(dpm_port *port)
{
    return (worker *)(void *)((char *)port - offsetof(worker, port));
}

/* ---- Moving tasks between the queue and the workers ---- */

static void update_idleness(dpm_dispatcher *d, worker *w)
{
    bool is_idle = !w->task_count && !w->is_paused && !w->port.is_closed;
    if (is_idle && !w->is_listed_as_idle) {
        TAILQ_INSERT_HEAD(&d->idle, w, place);
        w->idle_since = dpm_seconds();
    } else if (!is_idle && w->is_listed_as_idle) {
        TAILQ_REMOVE(&d->idle, w, place);
    }
    w->is_listed_as_idle = is_idle;
}

static void unlist(dpm_dispatcher *d, task *t)
{
    worker *w = t->worker;
    if (w) {
        TAILQ_REMOVE(&w->tasks, t, place);
        w->task_count--;
        w->task_bytes -= dpm_frame_bytes(t->frame);
    } else {
        TAILQ_REMOVE(&d->queue, t, place);
        d->waiting_count--;
    }
    t->worker = NULL;
}

static void drop_task(dpm_dispatcher *d, task *t)
{
    unlist(d, t);
    dpm_index_take(&d->tasks, t->entry.number);
    free_task(t);
}

/* Put all but the first `kept` of a worker's tasks at the front of the queue, in their order. */
static void take_back(dpm_dispatcher *d, worker *w, size_t kept)
{
    while (w->task_count > kept) {
        task *t = TAILQ_LAST(&w->tasks, task_list);
        unlist(d, t);
        TAILQ_INSERT_HEAD(&d->queue, t, place);
        d->waiting_count++;
    }
}

static int send_definition(dpm_dispatcher *d, worker *w, uint64_t number)
{
    definition *wanted = dpm_index_find(&d->definitions, number);
    if (!wanted || dpm_index_find(&w->definitions, number))
        return DPM_OK;
    dpm_indexed *entry = calloc(1, sizeof *entry);
    if (entry)
        entry->number = number;
    if (!entry || dpm_index_add(&w->definitions, entry) != DPM_OK) {
        free(entry);
        return dpm_no_memory();
    }
    return dpm_port_queue(&w->port, wanted->frame);
}

static int assign(dpm_dispatcher *d, worker *w, task *t)
{
    for (size_t i = 0; i < t->frame->header.need_count; i++)
        DPM_TRY(send_definition(d, w, t->frame->needs[i]));
    unlist(d, t);
    TAILQ_INSERT_TAIL(&w->tasks, t, place);
    t->worker = w;
    w->task_count++;
    w->task_bytes += dpm_frame_bytes(t->frame);
    update_idleness(d, w);
    return dpm_port_queue(&w->port, t->frame);
}

static bool may_send_ahead(const dpm_dispatcher *d, const worker *w, const task *t)
{
    if (w->tasks_left || w->task_count >= w->depth ||
        w->task_count * d->workers.count > d->waiting_count ||
        w->task_bytes + dpm_frame_bytes(t->frame) > AHEAD_BYTES || !TAILQ_EMPTY(&d->idle))
        return false;
    for (size_t i = 0; i < t->frame->header.need_count; i++)
        if (!dpm_index_find(&w->definitions, t->frame->needs[i]))
            return false;
    return true;
}

static int supply(dpm_dispatcher *d, worker *w)
{
    while (!w->is_paused && !TAILQ_EMPTY(&d->queue)) {
        task *t = TAILQ_FIRST(&d->queue);
        if (w->task_count && !may_send_ahead(d, w, t))
            break;
        DPM_TRY(assign(d, w, t));
    }
    dpm_port_flush(&w->port);
    return DPM_OK;
}

/* A task that was sent ahead will soon have started or come back, so that answer waits. */
static int answer(dpm_dispatcher *d)
{
    task *t = dpm_index_find(&d->tasks, d->question.number);
    if (!d->question.number || (t && t->worker && t != TAILQ_FIRST(&t->worker->tasks)))
        return DPM_OK;
    bool is_waiting = t && !t->worker && !t->deaths;
    if (is_waiting && d->question.kind == DPM_WITHDRAW)
        drop_task(d, t);
    d->question.number = 0;
    return dpm_port_queue_header(&d->from_caller, DPM_ANSWER, 0, is_waiting);
}

/* ---- What arrives ---- */

static int forget(dpm_dispatcher *d, dpm_frame *frame)
{
    uint64_t number = frame->header.number;
    free_definition(dpm_index_take(&d->definitions, number));
    for (worker *w = NULL; (w = dpm_index_next(&d->workers, w));) {
        void *entry = dpm_index_take(&w->definitions, number);
        bool had_it = entry != NULL;
        free(entry);
        /* A busy worker is told along with its next task, since it is not reading. */
        if (had_it)
            DPM_TRY(dpm_port_queue(&w->port, frame));
        if (had_it && !w->task_count)
            dpm_port_flush(&w->port);
    }
    return DPM_OK;
}

/* Return a new record that is to hold the frame, or NULL. */
static void *file_under_number(dpm_index *index, size_t bytes, dpm_frame *frame)
{
    dpm_indexed *entry = calloc(1, bytes);
    if (entry)
        entry->number = frame->header.number;
    if (!entry || dpm_index_add(index, entry) != DPM_OK) {
        free(entry);
        return NULL;
    }
    frame->holders++;
    return entry;
}

static int take_from_caller(dpm_dispatcher *d, dpm_frame *frame)
{
    dpm_header header = frame->header;
    if (header.kind == DPM_TASK) {
        task *t = file_under_number(&d->tasks, sizeof *t, frame);
        if (!t)
            return dpm_no_memory();
        t->frame = frame;
        TAILQ_INSERT_TAIL(&d->queue, t, place);
        d->waiting_count++;
    } else if (header.kind == DPM_DEFINE && !dpm_index_find(&d->definitions, header.number)) {
        definition *made = file_under_number(&d->definitions, sizeof *made, frame);
        if (!made)
            return dpm_no_memory();
        made->frame = frame;
    } else if (header.kind == DPM_FORGET) {
        return forget(d, frame);
    } else if (header.kind == DPM_INQUIRE || header.kind == DPM_WITHDRAW) {
        d->question = header;
    }
    return DPM_OK;
}

static int take_from_worker(dpm_dispatcher *d, worker *w, dpm_frame *frame)
{
    task *running = TAILQ_FIRST(&w->tasks);
    if (frame->header.kind == DPM_SLOW) {
        w->depth = 1;
        take_back(d, w, 1);
        return dpm_port_queue_header(&w->port, DPM_TAKEN_BACK, 0, 0);
    }
    if (frame->header.kind == DPM_APPENDING && running) {
        dpm_frame_release(running->appending);
        running->appending = frame;
        frame->holders++;
    }
    if (frame->header.kind != DPM_RESULT || !running ||
        running->entry.number != frame->header.number)
        return DPM_OK;
    size_t fitting = 1 + AHEAD_MICROSECONDS / ((size_t)frame->header.detail + 1);
    w->depth += w->depth < MOST_AHEAD;
    w->depth = fitting < w->depth ? fitting : w->depth;
    drop_task(d, running);
    w->is_spent = w->tasks_left == 1;
    w->tasks_left -= w->tasks_left > 0;
    d->has_news |= w->is_paused && !w->task_count;
    return dpm_port_queue(&d->to_caller, frame);
}

static bool is_callers(const dpm_dispatcher *d, const dpm_port *port)
{
    return port == &d->from_caller || port == &d->to_caller;
}

static int hear(void *listener, dpm_port *port, dpm_frame *frame)
{
    dpm_dispatcher *d = listener;
    int status = is_callers(d, port) ? take_from_caller(d, frame)
                                     : take_from_worker(d, worker_of(port), frame);
    dpm_frame_release(frame);
    return status;
}

static int attend(dpm_dispatcher *d, dpm_port *port, uint32_t events)
{
    bool has_ended = false;
    if (events & ~(uint32_t)EPOLLOUT)
        DPM_TRY(dpm_port_read(port, false, hear, d, &has_ended));
    has_ended |= !is_callers(d, port) && worker_of(port)->is_spent;
    if (has_ended) {
        dpm_port_close(port);
        d->has_news = true;
    }
    if (is_callers(d, port))
        return DPM_OK;
    worker *w = worker_of(port);
    if (has_ended)
        take_back(d, w, 1);
    update_idleness(d, w);
    DPM_TRY(answer(d));
    return has_ended ? DPM_OK : supply(d, w);
}

static int settle(dpm_dispatcher *d)
{
    DPM_TRY(answer(d));
    while (d->waiting_count && !TAILQ_EMPTY(&d->idle))
        DPM_TRY(supply(d, TAILQ_FIRST(&d->idle)));
    dpm_port_flush(&d->from_caller);
    dpm_port_flush(&d->to_caller);
    return DPM_OK;
}

int dpm_dispatcher_run(dpm_dispatcher *d, double seconds)
{
    double deadline = dpm_seconds() + seconds;
    DPM_TRY(settle(d));
    d->has_news = false;
    while (!d->has_news && seconds > 0) {
        struct epoll_event events[EVENTS_AT_ONCE];
        int count = epoll_wait(d->poller, events, EVENTS_AT_ONCE, (int)ceil(seconds * 1e3));
        for (int i = 0; i < count; i++) {
            if (events[i].data.ptr)
                DPM_TRY(attend(d, events[i].data.ptr, events[i].events));
            else
                d->has_news = true;
        }
        DPM_TRY(settle(d));
        seconds = deadline - dpm_seconds();
    }
    return DPM_OK;
}

/* ---- Workers coming and going ---- */

int dpm_dispatcher_add(dpm_dispatcher *d, uint64_t number, int socket, size_t most_tasks)
{
    worker *w = calloc(1, sizeof *w);
    if (!w) {
        close(socket);
        return dpm_no_memory();
    }
    w->entry.number = number;
    w->depth = 1;
    w->tasks_left = most_tasks;
    TAILQ_INIT(&w->tasks);
    int status = dpm_port_open(&w->port, socket, d->poller);
    if (status == DPM_OK)
        status = dpm_index_add(&d->workers, &w->entry);
    if (status == DPM_OK)
        update_idleness(d, w);
    else
        free_worker(w);
    return status;
}

void dpm_dispatcher_pause(dpm_dispatcher *d, uint64_t number, bool is_paused)
{
    worker *w = dpm_index_find(&d->workers, number);
    if (w) {
        w->is_paused = is_paused;
        update_idleness(d, w);
    }
}

int dpm_dispatcher_remove(dpm_dispatcher *d, uint64_t number, bool may_retry, dpm_loss *loss)
{
    worker *w = dpm_index_find(&d->workers, number);
    bool has_ended;
    *loss = (dpm_loss){0};
    if (!w)
        return DPM_OK;
    task *blamed = may_retry ? NULL : TAILQ_FIRST(&w->tasks);
    uint64_t blamed_number = blamed ? blamed->entry.number : 0;
    if (!w->port.is_closed)
        DPM_TRY(dpm_port_read(&w->port, true, hear, d, &has_ended));
    dpm_port_close(&w->port);
    update_idleness(d, w);
    task *running = TAILQ_FIRST(&w->tasks);
    if (running && (may_retry || running->entry.number == blamed_number)) {
        dpm_frame *word = running->appending;
        loss->task = running->entry.number;
        loss->is_repeated = may_retry && !word && running->deaths++ < running->frame->header.detail;
        if (word) {
            size_t bytes = word->header.payload_bytes;
            loss->note_bytes = bytes < sizeof loss->note ? bytes : sizeof loss->note;
            memcpy(loss->note, word->needs + word->header.need_count, loss->note_bytes);
        }
        if (!loss->is_repeated)
            drop_task(d, running);
    }
    take_back(d, w, 0);
    dpm_index_take(&d->workers, number);
    free_worker(w);
    return DPM_OK;
}

dpm_dispatcher_facts dpm_dispatcher_describe(const dpm_dispatcher *d)
{
    return (dpm_dispatcher_facts){d->workers.count, d->waiting_count, !d->from_caller.is_closed};
}

void dpm_dispatcher_list_workers(const dpm_dispatcher *d, dpm_worker_facts *workers)
{
    double now = dpm_seconds();
    for (worker *w = NULL; (w = dpm_index_next(&d->workers, w));) {
        const task *running = TAILQ_FIRST(&w->tasks);
        *workers++ =
            (dpm_worker_facts){w->entry.number, running ? running->entry.number : 0,
                               w->is_listed_as_idle ? now - w->idle_since : 0, w->port.is_closed};
    }
}

int dpm_dispatcher_create(int tasks, int results, int wakeup, dpm_dispatcher **dispatcher)
{
    dpm_dispatcher *d = calloc(1, sizeof *d);
    if (!d)
        return dpm_no_memory();
    TAILQ_INIT(&d->queue);
    TAILQ_INIT(&d->idle);
    d->poller = epoll_create1(EPOLL_CLOEXEC);
    int first = dpm_port_open(&d->from_caller, tasks, d->poller);
    int second = dpm_port_open(&d->to_caller, results, d->poller);
    struct epoll_event event = {EPOLLIN, {.ptr = NULL}};
    if (first != DPM_OK || second != DPM_OK ||
        epoll_ctl(d->poller, EPOLL_CTL_ADD, wakeup, &event) != 0) {
        dpm_set_message("cannot watch the caller's sockets: %s", strerror(errno));
        dpm_dispatcher_free(d);
        return DPM_ERR_MEMORY;
    }
    *dispatcher = d;
    return DPM_OK;
}

void dpm_dispatcher_free(dpm_dispatcher *d)
{
    if (!d)
        return;
    dpm_index_clear(&d->workers, free_worker);
    dpm_index_clear(&d->tasks, free_task);
    dpm_index_clear(&d->definitions, free_definition);
    dpm_port_close(&d->from_caller);
    dpm_port_close(&d->to_caller);
    close(d->poller);
    free(d);
}
