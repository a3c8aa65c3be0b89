/* The methods of dpm._core.Job that concern the pool and its processes. */
#include "job_type.h"

static PyObject *set_greeting(job_object *self, PyObject *arrays)
{
    if (!is_usable(self))
        return NULL;
    bool is_owner = dpm_job_id(self->job) == 0 && FACTS.process_count > 0; /* 0 before entering */
    if (self->greeting || !is_owner || !PyTuple_Check(arrays))
        return PyErr_Format(PyExc_TypeError, "the owner sets one tuple as the greeting");
    self->greeting = Py_NewRef(arrays);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arrays); i++) {
        PyObject *array = PyTuple_GET_ITEM(arrays, i);
        void *data;
        if (!to_data(array, (void *)&data))
            return NULL;
        int status = dpm_job_add_greeting(
            self->job, data, data ? (size_t)PyArray_NBYTES((PyArrayObject *)array) : 0);
        if (status != DPM_OK)
            return raise_status(status);
    }
    Py_RETURN_NONE;
}

static PyObject *take_greeting(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    PyObject *list = PyList_New(0);
    dpm_message part;
    for (int i = 0; list && dpm_job_take_greeting(self->job, i, &part); i++) {
        append(&list, PyByteArray_FromStringAndSize(part.data, (Py_ssize_t)part.size));
        free(part.data);
    }
    return list;
}

static PyObject *set_command(job_object *self, PyObject *args)
{
    PyObject *words;
    int reserve, status;
    if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &words, &reserve) || !is_usable(self))
        return NULL;
    const char **command = to_strings(words);
    if (!command)
        return NULL;
    WITHOUT_GIL(status, dpm_job_set_command(self->job, command, reserve));
    PyMem_Free((void *)command);
    return none_or_raise(status);
}

static PyObject *spawn(job_object *self, PyObject *args)
{
    PyObject *words, *labels;
    int count, status = DPM_OK;
    if (!PyArg_ParseTuple(args, "O!iO!", &PyTuple_Type, &words, &count, &PyTuple_Type, &labels) ||
        !is_usable(self))
        return NULL;
    const char **command = to_strings(words), **names = command ? to_strings(labels) : NULL;
    bool converted = names != NULL;
    self->busy = true;
    if (converted)
        WITHOUT_GIL(status, dpm_job_spawn(self->job, command, count, names[0] ? names : NULL));
    self->busy = false;
    PyMem_Free((void *)command);
    PyMem_Free((void *)names);
    return converted ? none_or_raise(status) : NULL;
}

static PyObject *enter(job_object *self, PyObject *args)
{
    const char *problem;
    if (!PyArg_ParseTuple(args, "z", &problem))
        return NULL;
    RETURN_BLOCKING(dpm_job_enter(self->job, problem));
}

static PyObject *evict(job_object *self, PyObject *args)
{
    int rank;
    if (!PyArg_ParseTuple(args, "i", &rank))
        return NULL;
    RETURN_BLOCKING(dpm_job_evict(self->job, rank));
}

static PyObject *poll_job(job_object *self, PyObject *Py_UNUSED(unused))
{
    int changed, status;
    BLOCKING(status, dpm_job_poll(self->job, &changed));
    return status == DPM_OK ? PyBool_FromLong(changed) : raise_status(status);
}

static PyObject *wait_parked(job_object *self, PyObject *args)
{
    double timeout_seconds;
    if (!PyArg_ParseTuple(args, "d", &timeout_seconds))
        return NULL;
    RETURN_BLOCKING(dpm_job_wait(self->job, timeout_seconds));
}

BLOCKING_METHOD(end, dpm_job_end(self->job))

static PyObject *close_job(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!self->job)
        Py_RETURN_NONE;
    RETURN_BLOCKING(dpm_job_close(&self->job));
}

static PyObject *take_comm(job_object *self, PyObject *Py_UNUSED(unused))
{
    return is_usable(self) ? PyLong_FromLong(dpm_comm_to_handle(dpm_job_take_comm(self->job)))
                           : NULL;
}

static PyObject *job_clock(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    return wrap_clock(PyType_GetModuleState(Py_TYPE(self)), dpm_job_clock(self->job));
}

static PyObject *now(job_object *self, PyObject *Py_UNUSED(unused))
{
    return is_usable(self) ? PyFloat_FromDouble(dpm_job_now(self->job)) : NULL;
}

static PyObject *shift_clock(job_object *self, PyObject *args)
{
    double seconds;
    if (!PyArg_ParseTuple(args, "d", &seconds) || !is_usable(self))
        return NULL;
    dpm_job_shift_clock(self->job, seconds);
    Py_RETURN_NONE;
}

static PyObject *name_in_crashes(job_object *self, PyObject *tells_others)
{
    if (!is_usable(self))
        return NULL;
    dpm_job_name_in_crashes(self->job, PyObject_IsTrue(tells_others));
    Py_RETURN_NONE;
}

static PyObject *processes(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    PyObject *list = PyList_New(0);
    for (int i = 0, count = FACTS.process_count; list && i < count; i++) {
        dpm_member who = dpm_job_process(self->job, i);
        append(&list, Py_BuildValue("iNiNi", who.id, decode(who.name), who.rank, decode(who.host),
                                    who.pid));
    }
    return list;
}

static PyObject *hosts(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    PyObject *list = PyList_New(0);
    for (int site = 0, count = FACTS.host_count, slots; list && site < count; site++) {
        const char *name = dpm_job_host(self->job, site, &slots);
        if (name)
            append(&list, Py_BuildValue("Ni", decode(name), slots));
    }
    return list;
}

static PyObject *warning(job_object *self, PyObject *Py_UNUSED(unused))
{
    const char *text = self->job && !self->busy ? dpm_job_warning(self->job) : NULL;
    return text ? decode(text) : Py_NewRef(Py_None);
}

PyMethodDef job_pool_methods[] = {
    {"set_greeting", FUNCTION(set_greeting), METH_O, NULL},
    {"take_greeting", FUNCTION(take_greeting), METH_NOARGS, NULL},
    {"set_command", FUNCTION(set_command), METH_VARARGS, NULL},
    {"spawn", FUNCTION(spawn), METH_VARARGS, NULL},
    {"enter", FUNCTION(enter), METH_VARARGS, NULL},
    {"evict", FUNCTION(evict), METH_VARARGS, NULL},
    {"poll", FUNCTION(poll_job), METH_NOARGS, NULL},
    {"wait", FUNCTION(wait_parked), METH_VARARGS, NULL},
    {"end", FUNCTION(end), METH_NOARGS, NULL},
    {"close", FUNCTION(close_job), METH_NOARGS, NULL},
    {"take_comm", FUNCTION(take_comm), METH_NOARGS, NULL},
    {"clock", FUNCTION(job_clock), METH_NOARGS, NULL},
    {"now", FUNCTION(now), METH_NOARGS, NULL},
    {"shift_clock", FUNCTION(shift_clock), METH_VARARGS, NULL},
    {"name_in_crashes", FUNCTION(name_in_crashes), METH_O, NULL},
    {"processes", FUNCTION(processes), METH_NOARGS, NULL},
    {"hosts", FUNCTION(hosts), METH_NOARGS, NULL},
    {"warning", FUNCTION(warning), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
