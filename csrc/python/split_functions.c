/* The module's functions that make splits, which are capsules, and that deal out rows
 * and items. */
#include "module.h"

static const char split_name[] = "dpm split";

static void free_split(PyObject *capsule)
{
    dpm_split *split = PyCapsule_GetPointer(capsule, split_name);
    dpm_split_free(&split);
}

static PyObject *wrap_split(dpm_split *split, int status)
{
    PyObject *capsule =
        status == DPM_OK ? PyCapsule_New(split, split_name, free_split) : raise_status(status);
    if (!capsule)
        dpm_split_free(&split);
    return capsule;
}

bool to_part(PyObject *split, PyObject *array, dpm_part *part)
{
    *part = (dpm_part){.split = PyCapsule_GetPointer(split, split_name)};
    if (!part->split || array == Py_None)
        return part->split != NULL;
    if (!import_numpy())
        return false;
    if (!PyArray_Check(array)) {
        PyErr_SetString(PyExc_TypeError, "expected an array or None");
        return false;
    }
    PyArrayObject *block = (PyArrayObject *)array;
    part->data = PyArray_DATA(block);
    part->strides = PyArray_IS_C_CONTIGUOUS(block) ? NULL : PyArray_STRIDES(block);
    return true;
}

typedef struct {
    dpm_axis items[DPM_MOST_AXES];
    int count;
} axis_list;

static int to_axes(PyObject *tuple, void *result)
{
    axis_list *axes = result;
    Py_ssize_t count = PyTuple_Size(tuple);
    axes->count = count > DPM_MOST_AXES ? DPM_MOST_AXES + 1 : (int)count; /* the core refuses it */
    for (int i = 0; i < axes->count && i < DPM_MOST_AXES; i++) {
        long long length;
        dpm_axis *axis = &axes->items[i];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(tuple, i), "Lip", &length, &axis->halo,
                              &axis->periodic))
            return 0;
        axis->length = length;
    }
    return count >= 0;
}

static PyObject *split_boxes(PyObject *Py_UNUSED(module), PyObject *args)
{
    axis_list axes;
    void *boxes;
    int size;
    dpm_split *split;
    if (!PyArg_ParseTuple(args, "O&O&i", to_axes, &axes, to_data, &boxes, &size))
        return NULL;
    int status = dpm_split_create(axes.items, axes.count, boxes, size, &split);
    return wrap_split(split, status);
}

static PyObject *grid_boxes(PyObject *Py_UNUSED(module), PyObject *args)
{
    axis_list axes;
    void *grid;
    int size;
    dpm_split *split;
    if (!PyArg_ParseTuple(args, "O&O&i", to_axes, &axes, to_data, &grid, &size))
        return NULL;
    int status = dpm_split_grid(axes.items, axes.count, grid, size, &split);
    if (status != DPM_OK)
        return raise_status(status);
    PyObject *boxes = PyBytes_FromStringAndSize((const char *)dpm_split_box(split, 0),
                                                (Py_ssize_t)sizeof(dpm_range) * size * axes.count);
    dpm_split_free(&split);
    return boxes;
}

static PyObject *deal(PyObject *Py_UNUSED(module), PyObject *args)
{
    MPI_Comm comm;
    void *weights, *held, *dealt;
    Py_ssize_t count;
    int takers, status;
    if (!PyArg_ParseTuple(args, "O&nO&iO&O&", to_comm, &comm, &count, to_data, &weights, &takers,
                          to_data, &held, to_data, &dealt))
        return NULL;
    WITHOUT_GIL(status, dpm_deal(comm, (size_t)count, weights, takers, held, dealt));
    return none_or_raise(status);
}

static int to_id_list(PyObject *pair, void *result)
{
    dpm_id_list *list = result;
    PyObject *ids;
    Py_ssize_t owned;
    if (!PyArg_ParseTuple(pair, "On", &ids, &owned) || !to_data(ids, (void *)&list->ids))
        return 0;
    list->count = (size_t)PyObject_Length(ids);
    list->owned = (size_t)owned;
    return 1;
}

static PyObject *check_ids(PyObject *Py_UNUSED(module), PyObject *args)
{
    MPI_Comm comm;
    const char *name;
    dpm_id_list named;
    unsigned long long known;
    int status;
    if (!PyArg_ParseTuple(args, "O&sO&K", to_comm, &comm, &name, to_id_list, &named, &known))
        return NULL;
    uint64_t digest = known;
    WITHOUT_GIL(status, dpm_check_ids(comm, name, named, &digest));
    return status == DPM_OK ? PyLong_FromUnsignedLongLong(digest) : raise_status(status);
}

static PyObject *fetch_items(PyObject *Py_UNUSED(module), PyObject *args)
{
    MPI_Comm comm;
    dpm_items held;
    dpm_id_list named;
    PyObject *ids, *rows;
    Py_ssize_t row_bytes;
    void *offsets;
    array_maker maker = {0};
    dpm_fetched got = {0};
    int status;
    if (!PyArg_ParseTuple(args, "O&s(OO&O)nO&O&O", to_comm, &comm, &held.name, &ids, to_data,
                          &held.lengths, &rows, &row_bytes, to_id_list, &named, to_data, &offsets,
                          &maker.make) ||
        !to_data(ids, (void *)&held.ids) || !to_data(rows, (void *)&held.rows))
        return NULL;
    held.count = (size_t)PyObject_Length(ids);
    held.row_count = (size_t)PyObject_Length(rows);
    held.row_bytes = (size_t)row_bytes;
    held.is_ragged = offsets != NULL;
    WITHOUT_GIL(status, dpm_fetch_items(comm, &held, named, offsets, make_rows, &maker, &got));
    return Py_BuildValue("NKK", made_rows(&maker, status), (unsigned long long)got.digest,
                         (unsigned long long)got.bytes_moved);
}

PyMethodDef split_functions[] = {
    {"split_boxes", split_boxes, METH_VARARGS, NULL},
    {"grid_boxes", grid_boxes, METH_VARARGS, NULL},
    {"deal", deal, METH_VARARGS, NULL},
    {"check_ids", check_ids, METH_VARARGS, NULL},
    {"fetch_items", fetch_items, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
