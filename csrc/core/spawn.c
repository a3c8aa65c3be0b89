#include "spawn.h"

#include "error.h"
#include "runtime.h"
#include "shim.h"
#include "transfer.h"
#include "wait.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { TAG_GREETING = 7001, TAG_HELLO, TAG_VERDICT, DISMISSED = -1 };
static const double default_timeout_seconds = 120;
static const double excuse_seconds = 2; /* for a late newcomer to say what holds it up */

static _Atomic bool has_abandoned;

typedef enum { LAUNCHING, PREPARING, SETTLED, ABANDONED } batch_stage;

struct dpm_batch {
    char **arguments, name[PATH_MAX], hosts[DPM_HOST_BYTES];
    dpm_shim_log log; /* for the owner's main thread */
    int count;
    dpm_greeting greeting;
    const dpm_bell *bell;
    dpm_process owner;
    double timeout_seconds, deadline;

    bool threaded;
    pthread_t thread;
    _Atomic batch_stage stage;

    MPI_Comm children;
    int announced; /* in flight */
    int status;
    char message[DPM_MESSAGE_BYTES];
    dpm_process newcomers[];
};

typedef struct {
    dpm_process process;
    char problem[DPM_MESSAGE_BYTES];
} hello;

dpm_process dpm_this_process(const dpm_bell *bell)
{
    dpm_process process;
    memset(&process, 0, sizeof process); /* the padding is sent too */
    process.pid = (int)getpid();
    process.rank = process.launch_rank = -1;
    process.clock = dpm_blank_model((dpm_source){0}, false);
    process.bell = bell->address;
    gethostname(process.host, sizeof process.host - 1);
    return process;
}

void dpm_ring(const dpm_bell *bell, const dpm_process *self, const dpm_process *other)
{
    if (strcmp(self->host, other->host) == 0)
        dpm_bell_ring(bell, &other->bell);
}

char **dpm_copy_command(const char *const *command)
{
    size_t count = 0, bytes = 0;
    while (command[count])
        bytes += strlen(command[count++]) + 1;
    char **copy = (char **)malloc((count + 1) * sizeof *copy + bytes);
    if (!copy)
        return NULL;
    char *text = (char *)(copy + count + 1);
    for (size_t i = 0; i < count; i++) {
        copy[i] = text;
        text = stpcpy(text, command[i]) + 1;
    }
    copy[count] = NULL;
    return copy;
}

static bool is_executable(const char *path)
{
    struct stat file;
    return stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0;
}

static bool find_in(const char *folder, int length, const char *name, const char *cwd,
                    char program[PATH_MAX])
{
    bool absolute = length ? folder[0] == '/' : name[0] == '/';
    int needed = snprintf(program, PATH_MAX, "%s%s%.*s%s%s", absolute ? "" : cwd,
                          absolute ? "" : "/", length, folder, length ? "/" : "", name);
    return needed < PATH_MAX && is_executable(program);
}

/* A launch that fails inside MPI spoils the job's exit status, even if handled. */
static int find_program(const char *name, char program[PATH_MAX])
{
    char cwd[PATH_MAX];
    if (!getcwd(cwd, sizeof cwd))
        return dpm_fail(DPM_ERR_SPAWN, "cannot spawn from the working directory: %s",
                        strerror(errno));
    const char *path = strchr(name, '/') ? NULL : getenv("PATH");
    while (path && *path) {
        size_t length = strcspn(path, ":");
        if (find_in(path, (int)length, name, cwd, program))
            return DPM_OK;
        path += length + (path[length] == ':');
    }
    if (find_in("", 0, name, cwd, program))
        return DPM_OK;
    return dpm_fail(DPM_ERR_SPAWN, "cannot spawn '%s': %s", name,
                    access(program, F_OK) == 0 ? "it is not an executable file"
                                               : "there is no such program");
}

/* For messages: the program itself, behind any `env NAME=VALUE...`. */
static const char *name_of(const char *const *command)
{
    int i = strcmp(command[0], "/usr/bin/env") == 0;
    while (i > 0 && command[i] && strchr(command[i], '='))
        i++;
    return command[i] ? command[i] : command[0];
}

static int launch(dpm_batch *batch)
{
    MPI_Comm self;
    MPI_Info info;
    dpm_await_departures(); /* Open MPI 4.1 can hang on a spawn while others finalise */
    DPM_TRY(DPM_MPI(MPI_Comm_dup(MPI_COMM_SELF, &self)));
    MPI_Comm_set_errhandler(self, MPI_ERRORS_RETURN);
    MPI_Info_create(&info);
#ifdef OPEN_MPI
    /* A spawn without a free slot ruins the job, and slots are freed late. */
    MPI_Info_set(info, "map_by", "slot:OVERSUBSCRIBE");
    MPI_Info_set(info, "bind_to", "none");
#endif
    if (batch->hosts[0] && strcmp(batch->hosts, batch->owner.host) != 0)
        MPI_Info_set(info, "host", batch->hosts);
    int status = DPM_MPI(MPI_Comm_spawn(dpm_shim_program, batch->arguments, batch->count, info, 0,
                                        self, &batch->children, MPI_ERRCODES_IGNORE));
    MPI_Info_free(&info);
    MPI_Comm_free(&self);
    if (status != DPM_OK)
        return dpm_fail(DPM_ERR_SPAWN, "cannot spawn '%s': %s", batch->name, dpm_error_message());
    MPI_Comm_set_errhandler(batch->children, MPI_ERRORS_RETURN);
    return DPM_OK;
}

static int check_wanted(void *subject)
{
    const dpm_batch *batch = subject;
    return atomic_load(&batch->stage) == ABANDONED ? DPM_ERR_SPAWN : DPM_OK;
}

/* The first message, to children that may be gone: a blocking send would spin for good. */
static int announce(dpm_batch *batch, int count)
{
    dpm_requests sends = {0};
    int status = DPM_OK;
    batch->announced = count;
    for (int child = 0; child < batch->count && status == DPM_OK; child++) {
        MPI_Request *request = dpm_requests_add(&sends);
        status = request ? DPM_MPI(MPI_Issend(&batch->announced, 1, MPI_INT, child, TAG_GREETING,
                                              batch->children, request))
                         : dpm_no_memory();
    }
    dpm_waiting waiting = {.test = dpm_test_requests, .subject = &sends, .patience = DPM_DOZE};
    if (count == DISMISSED)
        waiting.deadline = dpm_seconds() + excuse_seconds;
    else
        waiting.check = check_wanted, waiting.guard = batch;
    if (status == DPM_OK)
        status = dpm_wait(&waiting);
    dpm_requests_free(&sends);
    return status;
}

static int greet(dpm_batch *batch)
{
    DPM_TRY(announce(batch, batch->greeting.count));
    for (int i = 0; i < batch->greeting.count; i++) {
        dpm_bytes part = batch->greeting.parts[i];
        DPM_TRY(dpm_broadcast(&part.size, sizeof part.size, MPI_ROOT, batch->children));
        DPM_TRY(dpm_broadcast(part.data, part.size, MPI_ROOT, batch->children));
    }
    return DPM_OK;
}

/* DPM_ERR_MEMBER if all have answered, but one has a problem. */
static int hear_hellos(dpm_batch *batch)
{
    int status = DPM_OK;
    hello reply;
    for (int child = 0; child < batch->count; child++) {
        dpm_expected expected = {.comm = batch->children, .source = child, .tag = TAG_HELLO};
        dpm_waiting waiting = {.test = dpm_test_arrival,
                               .subject = &expected,
                               .patience = DPM_SLEEP,
                               .check = check_wanted,
                               .guard = batch};
        DPM_TRY(dpm_wait(&waiting));
        DPM_TRY(DPM_MPI(MPI_Recv(&reply, sizeof reply, MPI_BYTE, child, TAG_HELLO, batch->children,
                                 MPI_STATUS_IGNORE)));
        batch->newcomers[child] = reply.process;
        if (reply.problem[0] && status == DPM_OK)
            status = dpm_fail(DPM_ERR_MEMBER, "a new process on %s could not start:\n%s",
                              reply.process.host, reply.problem);
    }
    return status;
}

static void release(dpm_batch *batch)
{
    dpm_shim_close(&batch->log);
    free((void *)batch->arguments);
    free(batch);
}

static void *prepare(void *subject)
{
    dpm_batch *batch = subject;
    int status = launch(batch);
    batch_stage stage = LAUNCHING;
    if (!atomic_compare_exchange_strong(&batch->stage, &stage, PREPARING)) {
        if (status == DPM_OK && announce(batch, DISMISSED) == DPM_OK)
            MPI_Comm_disconnect(&batch->children);
        return NULL;
    }
    if (status == DPM_OK)
        status = greet(batch);
    if (status == DPM_OK)
        status = hear_hellos(batch);
    batch->status = status;
    snprintf(batch->message, sizeof batch->message, "%s", dpm_error_message());
    stage = PREPARING;
    if (atomic_compare_exchange_strong(&batch->stage, &stage, SETTLED))
        dpm_ring(batch->bell, &batch->owner, &batch->owner);
    return NULL;
}

int dpm_batch_start(const char *const *command, int count, const char *hosts, dpm_greeting greeting,
                    const dpm_bell *bell, dpm_batch **batch)
{
    DPM_TRY(dpm_require_spawn_settings());
    dpm_batch *made = calloc(1, sizeof *made + (size_t)count * sizeof(dpm_process));
    if (!made)
        return dpm_no_memory();
    made->log.descriptor = -1;
    char program[PATH_MAX];
    int status = find_program(command[0], program);
    snprintf(made->name, sizeof made->name, "%s", name_of(command));
    if (status == DPM_OK)
        made->arguments = dpm_shim_open(&made->log, made->name, program, command + 1);
    if (status == DPM_OK && !made->arguments)
        status = dpm_no_memory();
    if (status != DPM_OK) {
        release(made);
        return status;
    }
    snprintf(made->hosts, sizeof made->hosts, "%s", hosts);
    made->count = count;
    made->greeting = greeting;
    made->bell = bell;
    made->owner = dpm_this_process(bell);
    made->timeout_seconds = dpm_setting_seconds("DPM_SPAWN_TIMEOUT", default_timeout_seconds);
    made->deadline = dpm_seconds() + made->timeout_seconds;
    dpm_prepare_for_spawns();
    made->threaded = dpm_has_threads();
    if (!made->threaded) /* nobody would read it */
        dpm_shim_close(&made->log);
    *batch = made;
    made->threaded = made->threaded && pthread_create(&made->thread, NULL, prepare, made) == 0;
    if (!made->threaded)
        prepare(made);
    return DPM_OK;
}

bool dpm_batch_is_settled(const dpm_batch *batch)
{
    batch_stage stage = atomic_load(&batch->stage);
    return stage == SETTLED || dpm_shim_first_status(&batch->log) >= 0 ||
           dpm_seconds() > batch->deadline + (stage == LAUNCHING ? 0 : excuse_seconds);
}

static int test_settled(void *batch, bool *done)
{
    *done = dpm_batch_is_settled(batch);
    return DPM_OK;
}

/* No MPI call can be cancelled, so the batch is left to its thread, and never freed. */
static int abandon(dpm_batch *batch, batch_stage stage)
{
    int status = dpm_shim_first_status(&batch->log);
    const char *goal = stage == LAUNCHING ? "initialise MPI" : "join the job";
    has_abandoned = true;
    dpm_shim_kill_all(&batch->log);
    struct timespec soon; /* a thread that is still in MPI would crash MPI_Finalize */
    clock_gettime(CLOCK_REALTIME, &soon);
    soon.tv_sec += stage != LAUNCHING;
    if (batch->threaded && pthread_timedjoin_np(batch->thread, NULL, &soon) != 0)
        pthread_detach(batch->thread);
    dpm_shim_close(&batch->log);
    if (status < 0)
        return dpm_fail(DPM_ERR_SPAWN,
                        "'%s' did not %s within %g s; DPM_SPAWN_TIMEOUT sets this limit",
                        batch->name, goal, batch->timeout_seconds);
    if (status > 128)
        return dpm_fail(DPM_ERR_SPAWN, "'%s' died of signal %d (%s) before it could join the job",
                        batch->name, status - 128, strsignal(status - 128));
    return dpm_fail(DPM_ERR_SPAWN, "'%s' exited with status %d before it could join the job",
                    batch->name, status);
}

bool dpm_has_abandoned_spawn(void)
{
    return has_abandoned;
}

int dpm_batch_wait(dpm_batch *batch, const dpm_process **newcomers, int *count)
{
    dpm_wait(&(dpm_waiting){
        .test = test_settled, .subject = batch, .patience = DPM_SLEEP, .bell = batch->bell});
    batch_stage stage = atomic_exchange(&batch->stage, ABANDONED);
    if (stage != SETTLED || dpm_shim_first_status(&batch->log) >= 0)
        return abandon(batch, stage);
    if (batch->threaded)
        pthread_join(batch->thread, NULL);
    dpm_shim_close(&batch->log);
    if (batch->status != DPM_OK) {
        if (batch->status == DPM_ERR_MEMBER && dpm_batch_tell(batch, "") == DPM_OK)
            MPI_Comm_disconnect(&batch->children);
        int status = dpm_fail(DPM_ERR_SPAWN, "%s", batch->message);
        release(batch);
        return status;
    }
    *newcomers = batch->newcomers;
    *count = batch->count;
    return DPM_OK;
}

int dpm_batch_tell(dpm_batch *batch, const char *port)
{
    for (int child = 0; child < batch->count; child++) {
        const dpm_process *newcomer = &batch->newcomers[child];
        DPM_TRY(DPM_MPI(
            MPI_Send(port, (int)strlen(port) + 1, MPI_CHAR, child, TAG_VERDICT, batch->children)));
        dpm_ring(batch->bell, &batch->owner, newcomer);
        if (!port[0] && strcmp(newcomer->host, batch->owner.host) == 0)
            dpm_note_departure(newcomer->pid);
    }
    return DPM_OK;
}

void dpm_batch_free(dpm_batch *batch)
{
    MPI_Comm_disconnect(&batch->children);
    release(batch);
}

int dpm_receive_greeting(MPI_Comm parent, dpm_greeting *greeting, bool *dismissed)
{
    double timeout_seconds = dpm_setting_seconds("DPM_SPAWN_TIMEOUT", default_timeout_seconds);
    dpm_expected expected = {.comm = parent, .source = 0, .tag = TAG_GREETING};
    dpm_waiting waiting = {.test = dpm_test_arrival,
                           .subject = &expected,
                           .patience = DPM_DOZE,
                           .deadline = dpm_seconds() + timeout_seconds};
    if (dpm_wait(&waiting) != DPM_OK)
        return dpm_fail(DPM_ERR_TIMEOUT,
                        "no greeting came within %g s: was this process spawned "
                        "by a dpm job?",
                        timeout_seconds);
    int count = 0;
    DPM_TRY(DPM_MPI(MPI_Recv(&count, 1, MPI_INT, 0, TAG_GREETING, parent, MPI_STATUS_IGNORE)));
    *dismissed = count == DISMISSED;
    if (count <= 0)
        return DPM_OK;
    greeting->parts = calloc((size_t)count, sizeof *greeting->parts);
    if (!greeting->parts)
        return dpm_no_memory();
    while (greeting->count < count) {
        dpm_bytes *part = &greeting->parts[greeting->count++];
        DPM_TRY(dpm_broadcast(&part->size, sizeof part->size, 0, parent));
        part->data = malloc(part->size + 1);
        if (!part->data)
            return dpm_no_memory();
        DPM_TRY(dpm_broadcast(part->data, part->size, 0, parent));
    }
    return DPM_OK;
}

int dpm_await_verdict(MPI_Comm parent, const dpm_bell *bell, const char *problem,
                      char port[MPI_MAX_PORT_NAME])
{
    hello reply = {.process = dpm_this_process(bell)};
    snprintf(reply.problem, sizeof reply.problem, "%s", problem ? problem : "");
    int size = (int)(offsetof(hello, problem) + strlen(reply.problem) + 1);
    DPM_TRY(DPM_MPI(MPI_Send(&reply, size, MPI_BYTE, 0, TAG_HELLO, parent)));
    dpm_expected expected = {.comm = parent, .source = 0, .tag = TAG_VERDICT};
    DPM_TRY(dpm_wait(&(dpm_waiting){
        .test = dpm_test_arrival, .subject = &expected, .patience = DPM_SLEEP, .bell = bell}));
    return DPM_MPI(
        MPI_Recv(port, MPI_MAX_PORT_NAME, MPI_CHAR, 0, TAG_VERDICT, parent, MPI_STATUS_IGNORE));
}
