/* Names the member in a crash, since the launcher knows only the rank that it launched.
 * And gives some others a moment to say where they are, before the launcher kills them. */
#include "module.h"

#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static const int fatal_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
enum { SIGNAL_COUNT = sizeof fatal_signals / sizeof *fatal_signals, MOST_OTHERS = 8 };

/* Signal handlers belong to the process, so these do too. */
static struct sigaction earlier[SIGNAL_COUNT];
static char report[256];
static pid_t others[MOST_OTHERS];
static int other_count;
static bool is_installed;

static void on_crash(int number)
{
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(fatal_signals[i], &earlier[i], NULL);
    ssize_t written = write(STDERR_FILENO, report, strlen(report));
    (void)written;
    for (int i = 0; i < other_count; i++)
        kill(others[i], SIGURG);
    if (other_count > 0)
        nanosleep(&(struct timespec){.tv_nsec = 500000000}, NULL);
    raise(number);
}

PyObject *set_crash_report(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *text;
    PyObject *pids;
    if (!PyArg_ParseTuple(args, "zO!", &text, &PyList_Type, &pids))
        return NULL;
    other_count = 0;
    for (Py_ssize_t i = 0; i < Py_MIN(MOST_OTHERS, PyList_GET_SIZE(pids)); i++) {
        long pid = PyLong_AsLong(PyList_GET_ITEM(pids, i));
        if (pid < 1)
            return PyErr_Format(PyExc_ValueError, "a pid must be a positive integer");
        others[other_count++] = (pid_t)pid;
    }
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
