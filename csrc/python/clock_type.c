/* dpm._core.Clock: a dpm_clock. */
#include "module.h"

typedef struct {
    PyObject ob_base;
    dpm_clock *clock;
    bool syncing; /* the table of peers is being replaced */
} clock_object;

PyObject *wrap_clock(module_state *state, dpm_clock *clock)
{
    PyObject *self = clock ? state->clock_type->tp_alloc(state->clock_type, 0) : PyErr_NoMemory();
    if (self)
        ((clock_object *)self)->clock = clock;
    else
        dpm_clock_free(&clock);
    return self;
}

PyObject *create_clock(PyObject *module, PyObject *args)
{
    MPI_Comm comm;
    dpm_clock *clock = NULL;
    double drift_seconds;
    int status;
    if (!PyArg_ParseTuple(args, "O&d", to_comm, &comm, &drift_seconds))
        return NULL;
    WITHOUT_GIL(status, dpm_clock_create(comm, drift_seconds, NULL, NULL, &clock));
    return status == DPM_OK ? wrap_clock(PyModule_GetState(module), clock) : raise_status(status);
}

static void deallocate(clock_object *self)
{
    PyTypeObject *type = Py_TYPE(self);
    dpm_clock_free(&self->clock);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *now(clock_object *self, PyObject *Py_UNUSED(unused))
{
    return PyFloat_FromDouble(dpm_clock_now(self->clock));
}

static PyObject *offset(clock_object *self, PyObject *Py_UNUSED(unused))
{
    return PyFloat_FromDouble(dpm_clock_offset(self->clock));
}

static PyObject *error_bound(clock_object *self, PyObject *Py_UNUSED(unused))
{
    return PyFloat_FromDouble(dpm_clock_error_bound(self->clock));
}

static PyObject *offsets(clock_object *self, PyObject *Py_UNUSED(unused))
{
    if (self->syncing)
        return PyErr_Format(PyExc_RuntimeError, "another thread is synchronising the clock");
    PyObject *rows = PyList_New(dpm_clock_peer_count(self->clock));
    for (int rank = 0; rows && rank < PyList_GET_SIZE(rows); rank++) {
        dpm_offset row;
        dpm_clock_peer_offset(self->clock, rank, &row);
        PyList_SET_ITEM(
            rows, rank,
            Py_BuildValue("iNidd", rank, decode(row.host), row.pid, row.offset, row.error_bound));
        if (!PyList_GET_ITEM(rows, rank))
            Py_CLEAR(rows);
    }
    return rows;
}

static PyObject *synchronise(clock_object *self, PyObject *args)
{
    MPI_Comm comm;
    double drift_seconds;
    int status;
    if (!PyArg_ParseTuple(args, "O&d", to_comm, &comm, &drift_seconds))
        return NULL;
    if (self->syncing)
        return PyErr_Format(PyExc_RuntimeError, "another thread is synchronising the clock");
    self->syncing = true;
    WITHOUT_GIL(status, dpm_clock_sync(self->clock, comm, drift_seconds));
    self->syncing = false;
    return none_or_raise(status);
}

static PyObject *wait_until(clock_object *self, PyObject *args)
{
    double time;
    int on_time, status;
    if (!PyArg_ParseTuple(args, "d", &time))
        return NULL;
    WITHOUT_GIL(status, dpm_clock_wait_until(self->clock, time, &on_time));
    return status == DPM_OK ? PyBool_FromLong(on_time) : raise_status(status);
}

static PyObject *start_together(clock_object *self, PyObject *handle)
{
    MPI_Comm comm;
    int on_time, status;
    if (!to_comm(handle, &comm))
        return NULL;
    WITHOUT_GIL(status, dpm_clock_start_together(self->clock, comm, &on_time));
    return status == DPM_OK ? PyBool_FromLong(on_time) : raise_status(status);
}

static PyMethodDef methods[] = {
    {"now", FUNCTION(now), METH_NOARGS, NULL},
    {"offset", FUNCTION(offset), METH_NOARGS, NULL},
    {"error_bound", FUNCTION(error_bound), METH_NOARGS, NULL},
    {"offsets", FUNCTION(offsets), METH_NOARGS, NULL},
    {"sync", FUNCTION(synchronise), METH_VARARGS, NULL},
    {"wait_until", FUNCTION(wait_until), METH_VARARGS, NULL},
    {"start_together", FUNCTION(start_together), METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, (void *)deallocate}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec clock_spec = {"dpm._core.Clock", sizeof(clock_object), 0, SEALED_TYPE, slots};
