/* The methods of dpm._core.Job that make a change and move data. */
#include "job_type.h"

static int to_layout(PyObject *tuple, void *result)
{
    dpm_layout *layout = result;
    Py_ssize_t outer, row_bytes;
    long long length;
    if (!PyArg_ParseTuple(tuple, "nLnip", &outer, &length, &row_bytes, &layout->halo,
                          &layout->periodic))
        return 0;
    layout->outer = (size_t)outer;
    layout->length = length;
    layout->row_bytes = (size_t)row_bytes;
    return 1;
}

BLOCKING_METHOD(change, dpm_job_change(self->job))

/* The size goes first, so the processes cannot differ on it and need no check. */
static PyObject *broadcast(job_object *self, PyObject *args)
{
    char *data;
    Py_ssize_t size;
    int status;
    if (!PyArg_ParseTuple(args, "y#", &data, &size))
        return NULL;
    Py_ssize_t own_size = size;
    BLOCKING(status, dpm_job_broadcast_known(self->job, &size, sizeof size));
    PyObject *bytes = status == DPM_OK ? PyBytes_FromStringAndSize(own_size ? data : NULL, size)
                                       : raise_status(status);
    if (!bytes)
        return NULL;
    WITHOUT_GIL(status, dpm_job_broadcast_known(self->job, PyBytes_AS_STRING(bytes), (size_t)size));
    if (status == DPM_OK)
        return bytes;
    Py_DECREF(bytes);
    return raise_status(status);
}

static PyObject *move(job_object *self, PyObject *args)
{
    dpm_layout layout;
    void *old_block, *new_block;
    if (!PyArg_ParseTuple(args, "O&O&O&", to_layout, &layout, to_data, &old_block, to_data,
                          &new_block))
        return NULL;
    RETURN_BLOCKING(dpm_job_move(self->job, &layout, old_block, new_block));
}

static PyObject *move_rows(job_object *self, PyObject *args)
{
    void *rows;
    Py_ssize_t count, row_bytes;
    array_maker maker = {0};
    int status;
    if (!PyArg_ParseTuple(args, "O&nnO", to_data, &rows, &count, &row_bytes, &maker.make))
        return NULL;
    BLOCKING(status, dpm_job_move_rows(self->job, rows, (size_t)count, (size_t)row_bytes, make_rows,
                                       &maker));
    return made_rows(&maker, status);
}

static PyObject *commit(job_object *self, PyObject *Py_UNUSED(unused))
{
    uint64_t bytes_moved = 0;
    int status;
    BLOCKING(status, dpm_job_commit(self->job, &bytes_moved));
    return status == DPM_OK ? PyLong_FromUnsignedLongLong(bytes_moved) : raise_status(status);
}

static PyObject *update_halo(job_object *self, PyObject *args)
{
    dpm_layout layout;
    void *block;
    unsigned key;
    if (!PyArg_ParseTuple(args, "O&O&I", to_layout, &layout, to_data, &block, &key))
        return NULL;
    RETURN_BLOCKING(dpm_job_update_halo(self->job, &layout, block, key));
}

static PyObject *gather(job_object *self, PyObject *args)
{
    dpm_layout layout;
    void *block, *whole;
    int root;
    if (!PyArg_ParseTuple(args, "O&O&O&i", to_layout, &layout, to_data, &block, to_data, &whole,
                          &root))
        return NULL;
    RETURN_BLOCKING(dpm_job_gather(self->job, &layout, block, whole, root));
}

static PyObject *place_of(job_object *self, PyObject *args)
{
    int rank;
    if (!PyArg_ParseTuple(args, "i", &rank) || !is_usable(self))
        return NULL;
    return PyLong_FromLong(dpm_job_place_of(self->job, rank));
}

PyMethodDef job_data_methods[] = {
    {"place_of", FUNCTION(place_of), METH_VARARGS, NULL},
    {"change", FUNCTION(change), METH_NOARGS, NULL},
    {"broadcast", FUNCTION(broadcast), METH_VARARGS, NULL},
    {"move", FUNCTION(move), METH_VARARGS, NULL},
    {"move_rows", FUNCTION(move_rows), METH_VARARGS, NULL},
    {"commit", FUNCTION(commit), METH_NOARGS, NULL},
    {"update_halo", FUNCTION(update_halo), METH_VARARGS, NULL},
    {"gather", FUNCTION(gather), METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
