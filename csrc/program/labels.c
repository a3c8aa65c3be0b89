/* `dpm run --label`: the present rank in front of each line. Standard output and error become
 * pipes, which a thread copies to where they led before. */
#include "base/thread.h"
#include "program.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

enum { STREAMS = 2, PIECE_BYTES = 4096 };

static struct {
    int pipe;
    FILE *target;
    bool is_in_line;
} streams[STREAMS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int label;
static bool is_on;

/* Pass on all that has been written so far, and then take the label. */
static void drain(int next_label)
{
    char piece[PIECE_BYTES];
    pthread_mutex_lock(&lock);
    for (int i = 0; i < STREAMS; i++) {
        // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): the pipe does not block
        for (ssize_t size; (size = read(streams[i].pipe, piece, sizeof piece)) > 0;) {
            for (const char *letter = piece; letter < piece + size; letter++) {
                if (!streams[i].is_in_line)
                    fprintf(streams[i].target, "[%d] ", label);
                fputc(*letter, streams[i].target);
                streams[i].is_in_line = *letter != '\n';
            }
        }
        fflush(streams[i].target);
    }
    label = next_label >= 0 ? next_label : label;
    pthread_mutex_unlock(&lock);
}

static void *copy_lines(void *unused)
{
    struct pollfd pipes[] = {{streams[0].pipe, POLLIN, 0}, {streams[1].pipe, POLLIN, 0}};
    while (poll(pipes, STREAMS, -1) > 0 && (pipes[0].revents | pipes[1].revents) & POLLIN)
        drain(-1);
    return unused;
}

static bool turn_on(void)
{
    int ends[STREAMS][2];
    pthread_t thread;
    for (int i = 0; i < STREAMS; i++) {
        streams[i].target = fdopen(fcntl(STDOUT_FILENO + i, F_DUPFD_CLOEXEC, 0), "w");
        if (!streams[i].target || pipe2(ends[i], O_CLOEXEC) != 0)
            return false;
        setvbuf(streams[i].target, NULL, _IOLBF, 0);
        fcntl(streams[i].pipe = ends[i][0], F_SETFL, O_NONBLOCK);
    }
    if (!dpm_start_thread(&thread, copy_lines, NULL))
        return false;
    pthread_detach(thread);
    for (int i = 0; i < STREAMS; i++) {
        dup2(ends[i][1], STDOUT_FILENO + i);
        close(ends[i][1]);
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    return true;
}

void dpm_set_label(int rank)
{
    if (!dpm_program.options.has_labels)
        return;
    fflush(stdout);
    is_on = is_on || turn_on();
    if (is_on)
        drain(rank);
}
