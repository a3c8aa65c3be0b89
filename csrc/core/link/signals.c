#include "link/signals.h"

#include "base/wait.h"
#include "platform/library.h"

#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

static struct {
    struct sigaction earlier;
    _Atomic double unheeded_since; /* or 0 */
    atomic_bool is_chained, is_warning, was_warning;
} signals[NSIG];

static _Atomic(const dpm_listener *) listener;
static atomic_int listening_pid; /* a forked child must not pass its signals off as the parent's */
static atomic_int hearing_count;
static atomic_bool is_interrupt_put_off; /* the latest */

void dpm_set_listener(const dpm_listener *wanted)
{
    listening_pid = getpid();
    listener = wanted;
    while (!wanted && hearing_count > 0)
        sched_yield();
    for (int number = 1; number < NSIG; number++)
        signals[number].unheeded_since = 0;
}

void dpm_note_warning(int number)
{
    signals[number].was_warning = true;
    signals[number].is_warning = true;
}

bool dpm_is_warned_by(int number)
{
    return signals[number].is_warning;
}

void dpm_forget_warnings(void)
{
    signals[SIGUSR1].is_warning = false;
    signals[SIGTERM].is_warning = false;
}

void dpm_die_of(int number)
{
    signal(number, SIG_DFL);
    kill(getpid(), number);
}

static void act(int number)
{
    if (number == SIGUSR1)
        dpm_note_warning(number);
    hearing_count++;
    const dpm_listener *present = listening_pid == getpid() ? listener : NULL;
    bool is_dealt_with = present && present->hear(present->subject, number);
    hearing_count--;
    if (number == SIGINT)
        is_interrupt_put_off = is_dealt_with;
    bool is_fatal = number == SIGTERM || (number == SIGINT && !signals[number].is_chained);
    if (is_fatal && !is_dealt_with)
        dpm_die_of(number);
}

static void on_signal(int number)
{
    int saved_errno = errno;
    atomic_compare_exchange_strong(&signals[number].unheeded_since, &(double){0}, dpm_seconds());
    act(number);
    if (signals[number].is_chained)
        signals[number].earlier.sa_handler(number);
    errno = saved_errno;
}

bool dpm_heed_signal(int number)
{
    /* A program that has had a handler of its own for a while puts back only the binding's. */
    if (atomic_exchange(&signals[number].unheeded_since, 0) == 0)
        act(number);
    return number != SIGINT || is_interrupt_put_off;
}

double dpm_unheeded_seconds(int number)
{
    double since = signals[number].unheeded_since;
    return since == 0 || (number == SIGINT && is_interrupt_put_off) ? 0 : dpm_seconds() - since;
}

void dpm_heed_unchained_signals(void)
{
    for (int number = 1; number < NSIG; number++)
        if (!signals[number].is_chained)
            signals[number].unheeded_since = 0;
}

/* MPICH puts a handler on SIGUSR1, for news of deaths that Hydra by default never sends. */
static bool is_mpichs(void (*handler)(int))
{
    Dl_info found;
    void *address;
    memcpy((void *)&address, (void *)&handler, sizeof address);
    return DPM_IS_MPICH && dladdr(address, &found) && strcmp(found.dli_fname, dpm_mpi_path()) == 0;
}

bool dpm_is_signal_free(int number)
{
    struct sigaction present;
    sigaction(number, NULL, &present);
    void (*handler)(int) = present.sa_handler;
    if (handler == SIG_IGN) /* as dpm leaves these where they must not kill */
        return number == SIGUSR1 || signals[number].was_warning;
    bool is_bindings = signals[number].is_chained && handler == signals[number].earlier.sa_handler;
    return handler == SIG_DFL || handler == on_signal || is_bindings || is_mpichs(handler);
}

void dpm_catch_signal(int number, bool is_chained)
{
    /* A binding's thread must wake from a system call, to heed the signal. */
    struct sigaction present,
        action = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK | (is_chained ? 0 : SA_RESTART)};
    sigaction(number, NULL, &present);
    if (present.sa_handler == on_signal)
        return;
    signals[number].earlier = present;
    signals[number].is_chained = is_chained;
    sigaction(number, &action, NULL);
}

void dpm_release_signal(int number)
{
    struct sigaction present, ignoring = {.sa_handler = SIG_IGN};
    sigaction(number, NULL, &present);
    bool is_ending = number == SIGTERM && dpm_is_warned_by(number);
    if (present.sa_handler == on_signal)
        sigaction(number, is_ending ? &ignoring : &signals[number].earlier, NULL);
}
