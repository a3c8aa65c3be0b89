/* dpm-stub, which stands in for a newcomer that the warm process forks.
 *
 *   launcher - shell - stub  <- channel ->  keeper - newcomer
 *
 * The newcomer takes the stub's streams and its place in the shell's process group. The stub passes
 * on the signals that are sent to it alone, and ends as the newcomer has. If the stub or the keeper
 * is killed, so is the newcomer. dpm/_newcomers/warm.py has the other side.
 *
 *   dpm-stub NAME COMMAND...          ask the warm process of that name, or else become the command
 *   dpm-stub --keep SOCKET PID        be the keeper of that child
 *   dpm-stub --tie SOCKET COMMAND...  start the command as an orphan that dies with the socket */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ANSWER_MILLISECONDS = 2000 }; /* a process that takes longer is stopped or stuck */
enum { CANNOT_RUN = 126, NOT_FOUND = 127, SIGNALLED = 128 };

/* The newcomer offers itself with its pid. The keeper tells of its end. */
typedef struct {
    int pid, status, signal;
} news;

static int become(char **command)
{
    execv(command[0], command); // NOLINT(clang-analyzer-optin.taint.GenericTaint): as env does
    int status = errno == ENOENT ? NOT_FOUND : CANNOT_RUN;
    perror(command[0]);
    return status;
}

static int to_number(const char *text)
{
    return (int)strtol(text, NULL, 10);
}

/* ---- The stub ---- */

/* Any user may take an abstract name, so the streams go only to a process of this one's. */
static bool reach(int warm, const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct ucred peer;
    socklen_t size = sizeof peer;
    size_t length = strnlen(name, sizeof address.sun_path - 1);
    memcpy(address.sun_path + 1, name, length);
    return connect(warm, (struct sockaddr *)&address,
                   (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length)) == 0 &&
           getsockopt(warm, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

static bool send_streams(int channel)
{
    const int streams[] = {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof streams)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){"?", 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(sizeof streams);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(rights), streams, sizeof streams);
    return sendmsg(channel, &message, MSG_NOSIGNAL) == 1;
}

static bool answers(int socket)
{
    return poll(&(struct pollfd){socket, POLLIN, 0}, 1, ANSWER_MILLISECONDS) == 1;
}

/* Return the socket of a keeper and its newcomer, or -1. */
static int get_channel(const char *name)
{
    int warm = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), channel = -1;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof channel)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    if (warm < 0)
        return -1;
    if (reach(warm, name) && answers(warm) && recvmsg(warm, &message, MSG_CMSG_CLOEXEC) == 1 &&
        CMSG_FIRSTHDR(&message))
        memcpy(&channel, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof channel);
    close(warm);
    return channel;
}

static pid_t await_offer(int channel)
{
    news offer = {0};
    bool has_come = answers(channel) && recv(channel, &offer, sizeof offer, 0) == sizeof offer;
    return has_come ? offer.pid : 0;
}

static void pass_on_signals(int signals, pid_t newcomer)
{
    struct signalfd_siginfo heard;
    while (read(signals, &heard, sizeof heard) == sizeof heard)
        kill(newcomer, (int)heard.ssi_signo);
}

static int end_as(news ending)
{
    if (!ending.signal)
        return ending.status;
    sigset_t fatal;
    sigemptyset(&fatal);
    sigaddset(&fatal, ending.signal);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); /* it would replace the newcomer's */
    prctl(PR_SET_DUMPABLE, 0);
    signal(ending.signal, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &fatal, NULL);
    raise(ending.signal);
    return SIGNALLED + ending.signal;
}

/* The newcomer blocks all signals until it is told to go, so one that has reached both counts once.
 * Its pid stays its own until the socket closes. */
static int stand_in(int channel, int signals, pid_t newcomer)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setpgid(0, 0);
    pass_on_signals(signals, newcomer);
    send(channel, "!", 1, MSG_NOSIGNAL);
    struct pollfd sources[] = {{channel, POLLIN, 0}, {signals, POLLIN, 0}};
    while (poll(sources, 2, -1) < 0 || !sources[0].revents)
        pass_on_signals(signals, newcomer);
    news ending;
    if (recv(channel, &ending, sizeof ending, 0) != sizeof ending)
        ending = (news){.signal = SIGKILL};
    return end_as(ending);
}

static int ask(const char *name, char **command)
{
    sigset_t all, before;
    sigfillset(&all);
    sigemptyset(&before);
    sigprocmask(SIG_SETMASK, &all, &before);
    int signals = signalfd(-1, &all, SFD_CLOEXEC | SFD_NONBLOCK);
    int channel = sigisemptyset(&before) && signals > STDERR_FILENO ? get_channel(name) : -1;
    pid_t newcomer = channel >= 0 && send_streams(channel) ? await_offer(channel) : 0;
    if (newcomer > 0)
        return stand_in(channel, signals, newcomer);
    sigprocmask(SIG_SETMASK, &before, NULL);
    return become(command);
}

/* ---- The keeper, which starts with all signals blocked ---- */

static int keep(int stub, pid_t newcomer)
{
    sigset_t children;
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    /* What the stub sends is for the newcomer, so only a hang-up counts. */
    struct pollfd sources[] = {{stub, 0, 0}, {signalfd(-1, &children, 0), POLLIN, 0}};
    siginfo_t end = {0};
    while (sources[1].fd >= 0 && !end.si_pid && !sources[0].revents) {
        if (poll(sources, 2, -1) > 0 && sources[1].revents)
            sigwaitinfo(&children, NULL);
        waitid(P_PID, (id_t)newcomer, &end, WEXITED | WNOHANG | WNOWAIT);
    }
    if (end.si_pid) {
        news ending = end.si_code == CLD_EXITED ? (news){.status = end.si_status}
                                                : (news){.signal = end.si_status};
        send(stub, &ending, sizeof ending, MSG_NOSIGNAL);
        poll(sources, 1, -1);
    }
    kill(newcomer, SIGKILL);
    waitpid(newcomer, NULL, 0);
    return 0;
}

/* ---- The start of the warm process ---- */

/* Nothing is ever sent on the socket, so its only event is its end. The kernel then kills the
 * process, whatever that is doing. As an orphan, it is not among those that the owner waits for. */
static int tie(int owner, char **command)
{
    pid_t child = fork();
    if (child != 0)
        return child < 0;
    bool is_tied = setpgid(0, 0) == 0 && fcntl(owner, F_SETOWN, getpid()) == 0 &&
                   fcntl(owner, F_SETSIG, SIGKILL) == 0 && fcntl(owner, F_SETFL, O_ASYNC) == 0 &&
                   poll(&(struct pollfd){owner, POLLIN, 0}, 1, 0) == 0;
    return is_tied ? become(command) : 1;
}

int main(int count, char **words)
{
    if (count == 4 && strcmp(words[1], "--keep") == 0 && to_number(words[3]) > 0)
        return keep(to_number(words[2]), to_number(words[3]));
    if (count >= 4 && strcmp(words[1], "--tie") == 0)
        return tie(to_number(words[2]), words + 3);
    if (count >= 3 && words[1][0] != '-')
        return ask(words[1], words + 2);
    fputs("dpm-stub is a part of dpm, and is not run by hand\n", stderr);
    return 2;
}
