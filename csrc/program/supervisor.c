/* This process's link to `dpm run`, and the messages of dpm/_link/messages.py that need no more
 * than that. A connector (dpm/_supervisor/connector.py) authenticates the link and passes it here.
 */
#include "program.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_ANSWER_BYTES = 1 << 22 };

static dpm_link *supervisor;
static yyjson_doc *answer_of_connector;

/* Return the words of a JSON list and then those of `more`, each of which gets that prefix. */
static const char **join_words(dpm_heap *heap, yyjson_val *list, const char *prefix,
                               const char *const *more)
{
    size_t listed = yyjson_arr_size(list), count = 0;
    while (more[count])
        count++;
    const char **words = (const char **)dpm_adopt(heap, calloc(listed + count + 1, sizeof *words));
    for (size_t i = 0; words && i < listed; i++)
        words[i] = yyjson_get_str(yyjson_arr_get(list, i));
    for (size_t i = 0; words && i < count; i++) {
        char *word;
        if (asprintf(&word, "%s%s", prefix, more[i]) < 0 || !dpm_adopt(heap, word))
            return NULL;
        words[listed + i] = word;
    }
    return words;
}

/* The connector forks at once. It gets no signals, which launchers send to the whole group. */
static int start_connector(int socket, dpm_heap *heap)
{
    char pid[16];
    snprintf(pid, sizeof pid, "%d", (int)getpid());
    const char *arguments[] = {pid, dpm_program.is_newcomer ? "spawned" : "launched",
                               dpm_getenv("DPM_HOSTS") ? "on-hosts" : "here", NULL};
    const char **command = join_words(heap, dpm_program.options.connector, "", arguments);
    size_t count = 0;
    while (environ[count])
        count++;
    const char **variables = (const char **)dpm_adopt(heap, calloc(count + 2, sizeof *variables));
    if (!command || !variables)
        return dpm_no_memory();
    memcpy((void *)variables, (void *)environ, count * sizeof *variables);
    variables[count] = dpm_program.options.variable;

    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t blocked;
    pid_t child;
    sigfillset(&blocked);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    int error = posix_spawn(&child, command[0], &actions, &attributes, (char *const *)command,
                            (char *const *)variables);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    if (error)
        return dpm_fail(DPM_ERR_IO, "%s did not start: %s", command[0], strerror(error));
    waitpid(child, NULL, 0);
    return DPM_OK;
}

/* The answer is a JSON object. The link's descriptor comes with it, unless it has an "error". */
static int read_answer(int socket, dpm_heap *heap, int *descriptor)
{
    char *text = dpm_adopt(heap, malloc(MOST_ANSWER_BYTES));
    if (!text)
        return dpm_no_memory();
    size_t size = 0;
    for (ssize_t got = 1; got > 0 || (got < 0 && errno == EINTR);
         size += got > 0 ? (size_t)got : 0) {
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
        struct msghdr message = {.msg_iov = &(struct iovec){text + size, MOST_ANSWER_BYTES - size},
                                 .msg_iovlen = 1,
                                 .msg_control = control,
                                 .msg_controllen = sizeof control};
        got = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
        if (got > 0 && CMSG_FIRSTHDR(&message))
            memcpy(descriptor, CMSG_DATA((struct cmsghdr *)control), sizeof *descriptor);
    }
    answer_of_connector = dpm_parse_json((dpm_bytes){text, size});
    const char *error =
        yyjson_get_str(yyjson_obj_get(yyjson_doc_get_root(answer_of_connector), "error"));
    if (*descriptor >= 0)
        return DPM_OK;
    return dpm_fail(DPM_ERR_IO, "%s", error ? error : "its connector has failed");
}

static int open_link(void)
{
    int ends[2], descriptor = -1;
    dpm_heap heap = {0};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return dpm_fail(DPM_ERR_IO, "%s", strerror(errno));
    int status = start_connector(ends[1], &heap);
    close(ends[1]);
    status = status == DPM_OK ? read_answer(ends[0], &heap, &descriptor) : status;
    status = status == DPM_OK ? dpm_open_link(descriptor, descriptor, &supervisor) : status;
    if (descriptor >= 0)
        close(descriptor);
    if (status != DPM_OK) /* or it stays open, and by its end tells the connector of this one's */
        close(ends[0]);
    dpm_free_heap(&heap);
    return status;
}

dpm_link *dpm_reach_supervisor(void)
{
    if (!supervisor && dpm_program.options.connector && open_link() != DPM_OK)
        dpm_set_message("the job's supervisor is out of reach: %s", dpm_error_message());
    return supervisor;
}

void dpm_tell_news(const char *format, ...)
{
    char *pairs, *json;
    va_list arguments;
    if (!dpm_program.options.recovers || !supervisor)
        return;
    va_start(arguments, format);
    int length = vasprintf(&pairs, format, arguments);
    va_end(arguments);
    if (length >= 0 && asprintf(&json, "{\"facts\":{%s}}", pairs) >= 0) {
        dpm_tell(supervisor, "news", json);
        free(json);
    }
    if (length >= 0)
        free(pairs);
}

static char *quote(const char *text)
{
    yyjson_mut_doc *document = yyjson_mut_doc_new(NULL);
    char *quoted = dpm_spell_json(yyjson_mut_str(document, text)).data;
    yyjson_mut_doc_free(document);
    return quoted;
}

static int ask(const char *topic, const char *json, double seconds, dpm_frame *answer)
{
    dpm_frame unread = {0};
    int status =
        dpm_ask(supervisor, topic, json, (dpm_bytes){0}, seconds, answer ? answer : &unread);
    free(unread.whole.data);
    return status;
}

int dpm_send_text(const char *topic, const char *key, const char *text)
{
    char *quoted = quote(text), *json = NULL;
    bool is_made = quoted && asprintf(&json, "{\"%s\":%s}", key, quoted) >= 0;
    int status = is_made ? dpm_tell(supervisor, topic, json) : dpm_no_memory();
    free(is_made ? json : NULL);
    free(quoted);
    return status;
}

_Noreturn void dpm_give_up(const char *reason)
{
    char *quoted = quote(reason);
    dpm_frame end;
    dpm_tell_news("\"give_up\":%s", quoted ? quoted : "\"memory has run out\"");
    if (supervisor)
        dpm_await_frame(supervisor, DPM_SIGNALS, -1, false, &end);
    _exit(DPM_FAILED_STATUS);
}

void dpm_give_up_if_lost(void)
{
    if (dpm_program.is_computing && dpm_program.is_protected && dpm_program.error == DPM_ERR_LOST)
        dpm_give_up("the program did not come back to dpm_enter");
}

/* A socket shows the supervisor's end, but a folder may stay silent. */
double dpm_patience_seconds(void)
{
    return dpm_program.options.has_folder ? dpm_spawn_seconds() : -1;
}

static int heed_claim(const dpm_frame *answer, const char *wanted)
{
    yyjson_doc *document = dpm_parse_json(answer->json);
    yyjson_val *root = yyjson_doc_get_root(document);
    const char *name = yyjson_get_str(yyjson_obj_get(root, "name"));
    const char *refusal = yyjson_get_str(yyjson_arr_get(yyjson_obj_get(root, "refusal"), 1));
    int status = refusal ? dpm_fail(DPM_ERR_USAGE, "%s", refusal) : DPM_OK;
    if (!refusal && name && strcmp(name, wanted) != 0)
        dpm_say("%s is in use, so this job is %s", wanted, name);
    yyjson_doc_free(document);
    return status;
}

int dpm_claim_name(void)
{
    const dpm_options *options = &dpm_program.options;
    const char *name = options->name ? options->name : options->program_name;
    char json[256]; /* a name is short, and needs no escapes */
    dpm_frame answer = {0};
    snprintf(json, sizeof json, "{\"name\":\"%s\",\"must_match\":%s}", name,
             options->name ? "true" : "false");
    int status = ask("claim", json, dpm_patience_seconds(), &answer);
    status = status == DPM_OK ? heed_claim(&answer, name) : status;
    free(answer.whole.data);
    return status;
}

int dpm_set_newcomers_command(void)
{
    const char *const *own;
    dpm_heap heap = {0};
    DPM_TRY(dpm_own_command(&own));
    yyjson_val *starter = yyjson_obj_get(yyjson_doc_get_root(answer_of_connector), "starter");
    const char **command = join_words(&heap, starter, yyjson_arr_size(starter) ? "_" : "", own);
    int reserve = dpm_program.options.reserve, room = dpm_program.options.room;
    if (room && reserve > room - dpm_job_size(dpm_program.job))
        reserve = room > dpm_job_size(dpm_program.job) ? room - dpm_job_size(dpm_program.job) : 0;
    int status = command ? dpm_job_set_command(dpm_program.job, command, reserve) : dpm_no_memory();
    dpm_free_heap(&heap);
    return status;
}

void dpm_report_end(void)
{
    int status = dpm_program.exit_status;
    double seconds = dpm_grace_seconds();
    char json[64];
    if (!supervisor)
        return;
    snprintf(json, sizeof json, "{\"state\":\"%s\"}",
             status == 0                   ? "finished"
             : status == DPM_FAILED_STATUS ? "failed"
                                           : "stopped");
    ask("end", json, seconds, NULL);
    snprintf(json, sizeof json, "{\"status\":%d}", status);
    if (status != 0)
        ask("exiting", json, seconds, NULL);
}

void dpm_report_exit(int status)
{
    dpm_frame release = {0};
    if (!dpm_program.options.recovers || !supervisor)
        return;
    dpm_tell_news("\"status\":%d", status);
    /* An exit before the others have finished would count as a death. */
    bool waits = status == 0 && dpm_program.phase == DPM_FINISHED && dpm_tolerates_faults() &&
                 !dpm_program.is_newcomer;
    while (waits &&
           dpm_await_frame(supervisor, DPM_SIGNALS, 0.01, false, &release) == DPM_ERR_TIMEOUT)
        if (dpm_require_mpi() == DPM_OK)
            MPI_Iprobe(0, 0, MPI_COMM_SELF, &(int){0}, MPI_STATUS_IGNORE); /* for a last message */
    free(release.whole.data);
    /* Or the launch's end could overtake the news. */
    ask("news", "{\"facts\":{}}", dpm_grace_seconds(), NULL);
}

bool dpm_wish_for(int size, bool is_alone)
{
    const dpm_options *options = &dpm_program.options;
    static bool has_wish; /* with the supervisor */
    bool needs_launch = options->room && size > options->room;
    char json[32];
    snprintf(json, sizeof json, "{\"size\":%d}", size);
    dpm_program.has_wished |= !is_alone;
    if (!dpm_program.has_the_job || !(needs_launch || has_wish || options->may_queue))
        return needs_launch;
    has_wish = needs_launch;
    if (is_alone || dpm_is_first_member()) {
        if (!dpm_reach_supervisor())
            dpm_say("the job cannot grow beyond this launch: %s", dpm_error_message());
        else
            dpm_tell(supervisor, needs_launch ? "wish" : "withdrawal", needs_launch ? json : NULL);
    }
    return needs_launch;
}
