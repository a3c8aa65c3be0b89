/* The functions for signals, and the methods of dpm._core.Job for its watchdog. */
#include "job_type.h"

#include <signal.h>

#define WATCHDOG dpm_job_watchdog(self->job)

static int to_signal(PyObject *object, void *number)
{
    long value = PyLong_AsLong(object);
    *(int *)number = (int)value;
    if ((value < 1 || value >= NSIG) && !PyErr_Occurred())
        PyErr_SetString(PyExc_ValueError, "expected the number of a signal");
    return !PyErr_Occurred();
}

#define SIGNAL_FUNCTION(name, result)                                                              \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *object)                           \
    {                                                                                              \
        int number;                                                                                \
        return to_signal(object, &number) ? (result) : NULL;                                       \
    }

SIGNAL_FUNCTION(is_signal_free, PyBool_FromLong(dpm_is_signal_free(number)))
SIGNAL_FUNCTION(catch_signal, (dpm_catch_signal(number, true), Py_NewRef(Py_None)))
SIGNAL_FUNCTION(heed_signal, PyBool_FromLong(dpm_heed_signal(number)))
SIGNAL_FUNCTION(is_warned_by, PyBool_FromLong(dpm_is_warned_by(number)))

static PyObject *forget_warnings(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    dpm_forget_warnings();
    Py_RETURN_NONE;
}

static PyObject *report_crashes(PyObject *Py_UNUSED(module), PyObject *is_wanted)
{
    dpm_report_crashes(PyObject_IsTrue(is_wanted));
    Py_RETURN_NONE;
}

static PyObject *abort_job(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    dpm_abort(1);
    Py_RETURN_NONE;
}

PyMethodDef signal_functions[] = {
    {"is_signal_free", is_signal_free, METH_O, NULL},
    {"catch_signal", catch_signal, METH_O, NULL},
    {"heed_signal", heed_signal, METH_O, NULL},
    {"is_warned_by", is_warned_by, METH_O, NULL},
    {"forget_warnings", forget_warnings, METH_NOARGS, NULL},
    {"report_crashes", report_crashes, METH_O, NULL},
    {"abort", abort_job, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyObject *start_watchdog(job_object *self, PyObject *args)
{
    int saves, is_singleton, is_supervised, alerts;
    if (!PyArg_ParseTuple(args, "pppi", &saves, &is_singleton, &is_supervised, &alerts))
        return NULL;
    dpm_watchdog_options options = {saves, is_singleton, is_supervised, alerts};
    RETURN_BLOCKING(dpm_start_watchdog(WATCHDOG, options));
}

BLOCKING_METHOD(shield_newcomers, (dpm_job_shield_newcomers(self->job), DPM_OK))
BLOCKING_METHOD(stop_watchdog, (dpm_stop_watchdog(WATCHDOG), DPM_OK))
BLOCKING_METHOD(note_stop_together, (dpm_note_stop_together(WATCHDOG), DPM_OK))
BLOCKING_METHOD(repeat_signals, (dpm_repeat_signals(WATCHDOG), DPM_OK))

static PyObject *note_stage(job_object *self, PyObject *args)
{
    int stage;
    if (!PyArg_ParseTuple(args, "i", &stage) || !is_usable(self))
        return NULL;
    dpm_note_stage(WATCHDOG, (dpm_stage)stage);
    Py_RETURN_NONE;
}

static PyObject *say_later(job_object *self, PyObject *args)
{
    double seconds;
    const char *text;
    if (!PyArg_ParseTuple(args, "ds", &seconds, &text))
        return NULL;
    if (self->job)
        dpm_say_later(WATCHDOG, seconds, text);
    Py_RETURN_NONE;
}

static PyObject *be_patient(job_object *self, PyObject *is_patient)
{
    if (self->job)
        dpm_be_patient(WATCHDOG, PyObject_IsTrue(is_patient));
    Py_RETURN_NONE;
}

static PyObject *owes_interrupt(job_object *self, PyObject *Py_UNUSED(unused))
{
    return is_usable(self) ? PyBool_FromLong(dpm_owes_interrupt(WATCHDOG)) : NULL;
}

PyMethodDef job_watchdog_methods[] = {
    {"start_watchdog", FUNCTION(start_watchdog), METH_VARARGS, NULL},
    {"shield_newcomers", FUNCTION(shield_newcomers), METH_NOARGS, NULL},
    {"stop_watchdog", FUNCTION(stop_watchdog), METH_NOARGS, NULL},
    {"note_stage", FUNCTION(note_stage), METH_VARARGS, NULL},
    {"say_later", FUNCTION(say_later), METH_VARARGS, NULL},
    {"be_patient", FUNCTION(be_patient), METH_O, NULL},
    {"owes_interrupt", FUNCTION(owes_interrupt), METH_NOARGS, NULL},
    {"note_stop_together", FUNCTION(note_stop_together), METH_NOARGS, NULL},
    {"repeat_signals", FUNCTION(repeat_signals), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
