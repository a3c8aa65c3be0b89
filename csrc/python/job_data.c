/* The methods of dpm._core.Job that make a change and move data. */
#include "job_type.h"

BLOCKING_METHOD(change, dpm_job_change(self->job))

static bool to_array(PyObject *tuple, dpm_array *array)
{
    Py_ssize_t item_bytes;
    PyObject *from_split, *from, *to_split, *to;
    if (!PyArg_ParseTuple(tuple, "nOOOO", &item_bytes, &from_split, &from, &to_split, &to))
        return false;
    array->item_bytes = (size_t)item_bytes;
    return to_part(from_split, from, &array->from) && to_part(to_split, to, &array->to);
}

static PyObject *carry(job_object *self, const dpm_array *arrays, int count)
{
    uint64_t bytes_moved = 0;
    int status;
    BLOCKING(status, dpm_job_carry_arrays(self->job, arrays, count, &bytes_moved));
    return status == DPM_OK ? PyLong_FromUnsignedLongLong(bytes_moved) : raise_status(status);
}

static PyObject *move_arrays(job_object *self, PyObject *list)
{
    Py_ssize_t count = PyList_Size(list), converted = 0;
    if (count < 0)
        return NULL;
    dpm_array *arrays = PyMem_Calloc((size_t)count, sizeof *arrays);
    if (!arrays)
        return PyErr_NoMemory();
    while (converted < count && to_array(PyList_GET_ITEM(list, converted), &arrays[converted]))
        converted++;
    PyObject *result = converted == count ? carry(self, arrays, (int)count) : NULL;
    PyMem_Free(arrays);
    return result;
}

static PyObject *move_rows(job_object *self, PyObject *args)
{
    void *rows, *weights;
    Py_ssize_t count, row_bytes;
    array_maker maker = {0};
    int status;
    if (!PyArg_ParseTuple(args, "O&nnO&O", to_data, &rows, &count, &row_bytes, to_data, &weights,
                          &maker.make))
        return NULL;
    BLOCKING(status, dpm_job_carry_rows(self->job, rows, (size_t)count, (size_t)row_bytes, weights,
                                        make_rows, &maker));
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
    PyObject *split, *block;
    dpm_part part;
    Py_ssize_t item_bytes;
    unsigned key;
    if (!PyArg_ParseTuple(args, "OOnI", &split, &block, &item_bytes, &key) ||
        !to_part(split, block, &part))
        return NULL;
    RETURN_BLOCKING(dpm_job_update_box_halo(self->job, &part, (size_t)item_bytes, key));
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
    {"move_arrays", FUNCTION(move_arrays), METH_O, NULL},
    {"move_rows", FUNCTION(move_rows), METH_VARARGS, NULL},
    {"commit", FUNCTION(commit), METH_NOARGS, NULL},
    {"update_halo", FUNCTION(update_halo), METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
