/* The methods of dpm._core.Job that concern the pool and its processes. */
#include "job_type.h"

static PyObject *set_greeting(job_object *self, PyObject *arrays)
{
    if (!is_usable(self))
        return NULL;
    if (self->greeting || !dpm_is_owner(self->job) || !PyTuple_Check(arrays))
        return PyErr_Format(PyExc_TypeError, "the owner sets one tuple as the greeting");
    self->greeting = Py_NewRef(arrays);
    self->parts = PyMem_Calloc((size_t)PyTuple_GET_SIZE(arrays), sizeof *self->parts);
    if (!self->parts)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arrays); i++) {
        PyObject *array = PyTuple_GET_ITEM(arrays, i);
        if (!to_data(array, (void *)&self->parts[i].data))
            return NULL;
        self->parts[i].size = array == Py_None ? 0 : (size_t)PyArray_NBYTES((PyArrayObject *)array);
    }
    self->job->greeting = (dpm_greeting){self->parts, (int)PyTuple_GET_SIZE(arrays)};
    Py_RETURN_NONE;
}

static PyObject *take_greeting(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    dpm_greeting *greeting = &self->job->greeting;
    PyObject *list = PyList_New(dpm_is_owner(self->job) ? 0 : greeting->count);
    for (Py_ssize_t i = 0; list && i < PyList_GET_SIZE(list); i++) {
        dpm_bytes *part = &greeting->parts[i];
        PyObject *copy = PyByteArray_FromStringAndSize(part->data, (Py_ssize_t)part->size);
        free(part->data);
        *part = (dpm_bytes){0};
        PyList_SET_ITEM(list, i, copy);
        if (!copy)
            Py_CLEAR(list);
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

static PyObject *end(job_object *self, PyObject *Py_UNUSED(unused))
{
    RETURN_BLOCKING(dpm_job_end(self->job));
}

static PyObject *close_job(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!self->job)
        Py_RETURN_NONE;
    RETURN_BLOCKING(dpm_job_close(&self->job));
}

static PyObject *take_comm(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    MPI_Fint handle = MPI_Comm_c2f(self->job->comm);
    self->job->comm = MPI_COMM_NULL;
    return PyLong_FromLong(handle);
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

static PyObject *name_in_crashes(job_object *self, PyObject *tells_others)
{
    if (!is_usable(self))
        return NULL;
    describe_crashes(self->job, PyObject_IsTrue(tells_others));
    Py_RETURN_NONE;
}

static PyObject *processes(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    PyObject *list = PyList_New(self->job->shared.process_count);
    for (Py_ssize_t i = 0; list && i < PyList_GET_SIZE(list); i++) {
        const dpm_process *who = &self->job->processes[i];
        PyObject *row = Py_BuildValue("iNiNi", who->id, decode(who->name), who->rank,
                                      decode(who->host), who->pid);
        PyList_SET_ITEM(list, i, row);
        if (!row)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *hosts(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    PyObject *list = PyList_New(0);
    for (int site = 0; list && site < self->job->shared.host_count; site++) {
        const dpm_host *host = &self->job->hosts[site];
        PyObject *row = Py_BuildValue("Ni", decode(host->name), host->slots);
        if (!row || (!host->is_spent && PyList_Append(list, row) < 0))
            Py_CLEAR(list);
        Py_XDECREF(row);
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
    {"name_in_crashes", FUNCTION(name_in_crashes), METH_O, NULL},
    {"processes", FUNCTION(processes), METH_NOARGS, NULL},
    {"hosts", FUNCTION(hosts), METH_NOARGS, NULL},
    {"warning", FUNCTION(warning), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
