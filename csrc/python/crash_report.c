/* Names the member in a crash. The launcher knows only the rank that it launched. */
#include "module.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static const int fatal_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
enum { SIGNAL_COUNT = sizeof fatal_signals / sizeof *fatal_signals };

/* Signal handlers belong to the process, so these do too. */
static struct sigaction earlier[SIGNAL_COUNT];
static char report[256];
static bool is_installed;

static void on_crash(int number)
{
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(fatal_signals[i], &earlier[i], NULL);
    ssize_t written = write(STDERR_FILENO, report, strlen(report));
    (void)written;
    raise(number);
}

PyObject *set_crash_report(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *text;
    if (!PyArg_ParseTuple(args, "z", &text))
        return NULL;
    snprintf(report, sizeof report, "%s", text ? text : "");
    struct sigaction action = {.sa_handler = on_crash, .sa_flags = SA_ONSTACK | SA_NODEFER};
    for (int i = 0; i < SIGNAL_COUNT && is_installed != (text != NULL); i++) {
        struct sigaction current;
        sigaction(fatal_signals[i], NULL, &current);
        if (text)
            sigaction(fatal_signals[i], &action, &earlier[i]);
        else if (current.sa_handler == on_crash)
            sigaction(fatal_signals[i], &earlier[i], NULL);
    }
    is_installed = text != NULL;
    Py_RETURN_NONE;
}
