/* The walks that every pause makes: over values, and over frames. */
#include "module.h"

#include <frameobject.h>

/* ---- Whether values share anything ---- */

enum { MOST_PARTS = 33 };

typedef struct {
    Py_ssize_t most_items;
    int count;
    struct {
        PyObject *object;
        char *start, *end; /* of an array's memory */
    } parts[MOST_PARTS];
} plain_parts;

static void find_bounds(PyArrayObject *array, char **start, char **end)
{
    *start = PyArray_BYTES(array);
    *end = *start + PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
        *(reach < 0 ? start : end) += reach;
    }
}

/* It runs no Python code, so nothing changes meanwhile. */
static bool add_plain(plain_parts *seen, PyObject *value) // NOLINT(misc-no-recursion)
{
    if (is_atom(value) || PyArray_IsScalar(value, Number))
        return true;
    char *start = NULL, *end = NULL;
    bool is_array = PyArray_CheckExact(value);
    if (is_array && PyArray_SIZE((PyArrayObject *)value) > 0)
        find_bounds((PyArrayObject *)value, &start, &end);
    for (int i = 0; i < seen->count; i++)
        if (seen->parts[i].object == value ||
            (start < seen->parts[i].end && seen->parts[i].start < end))
            return false;
    if (seen->count == MOST_PARTS)
        return false;
    seen->parts[seen->count].object = value;
    seen->parts[seen->count].start = start;
    seen->parts[seen->count++].end = end;
    if (is_array)
        return !PyDataType_REFCHK(PyArray_DESCR((PyArrayObject *)value));
    bool is_dict = PyDict_CheckExact(value);
    if (!(is_dict || PyList_CheckExact(value) || PyTuple_CheckExact(value)) ||
        PyObject_Size(value) > seen->most_items)
        return false;
    PyObject *key, *item;
    for (Py_ssize_t at = 0; is_dict && PyDict_Next(value, &at, &key, &item);)
        if (!add_plain(seen, key) || !add_plain(seen, item))
            return false;
    for (Py_ssize_t at = 0; !is_dict && at < PySequence_Fast_GET_SIZE(value); at++)
        if (!add_plain(seen, PySequence_Fast_GET_ITEM(value, at)))
            return false;
    return true;
}

static PyObject *is_plainly_unshared(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *values;
    plain_parts seen = {.most_items = PY_SSIZE_T_MAX};
    if (!PyArg_ParseTuple(args, "O!|n", &PyTuple_Type, &values, &seen.most_items) ||
        !import_numpy())
        return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(values); i++)
        if (!add_plain(&seen, PyTuple_GET_ITEM(values, i)))
            Py_RETURN_FALSE;
    Py_RETURN_TRUE;
}

/* ---- The objects in a value ---- */

static int add_if_data(PyObject *value, void *list)
{
    bool is_code = PyType_Check(value) || PyModule_Check(value) || PyFunction_Check(value) ||
                   Py_IS_TYPE(value, &PyFrame_Type);
    return is_atom(value) || is_code ? 0 : PyList_Append(list, value);
}

/* dpm's handles lead to the whole job. -1 is an error. */
static int is_dpms(PyObject *value)
{
    if (!PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_HEAPTYPE))
        return strncmp(Py_TYPE(value)->tp_name, "dpm", 3) == 0;
    PyObject *module = PyObject_GetAttrString((PyObject *)Py_TYPE(value), "__module__");
    const char *name = module && PyUnicode_Check(module) ? PyUnicode_AsUTF8(module) : "";
    int verdict = module && name ? strncmp(name, "dpm", 3) == 0 : -1;
    Py_XDECREF(module);
    return verdict;
}

static bool take_object(PyObject *value, PyObject *seen, PyObject *found, PyObject *pending)
{
    PyObject *key = PyLong_FromVoidPtr(value);
    Py_ssize_t before = PySet_GET_SIZE(seen);
    bool is_noted = key && PySet_Add(seen, key) == 0;
    Py_XDECREF(key);
    if (!is_noted || PySet_GET_SIZE(seen) == before)
        return is_noted;
    int is_own = is_dpms(value);
    if (is_own)
        return is_own > 0;
    traverseproc traverse = PyObject_IS_GC(value) ? Py_TYPE(value)->tp_traverse : NULL;
    return PyList_Append(found, value) == 0 && !(traverse && traverse(value, add_if_data, pending));
}

static PyObject *objects_in(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *value;
    double most = INFINITY;
    if (!PyArg_ParseTuple(args, "O|d", &value, &most))
        return NULL;
    PyObject *found = PyList_New(0), *pending = PyList_New(0), *seen = PySet_New(NULL);
    bool is_fine = found && pending && seen && add_if_data(value, pending) == 0;
    for (Py_ssize_t at = 0;
         is_fine && at < PyList_GET_SIZE(pending) && (double)PySet_GET_SIZE(seen) < most;)
        for (Py_ssize_t level_end = PyList_GET_SIZE(pending); is_fine && at < level_end; at++)
            is_fine = take_object(PyList_GET_ITEM(pending, at), seen, found, pending);
    Py_XDECREF(pending);
    Py_XDECREF(seen);
    if (!is_fine)
        Py_CLEAR(found);
    return found;
}

/* ---- Frames ---- */

static PyObject *list_frames(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *first_call, *barrier, *own_files;
    if (!PyArg_ParseTuple(args, "OOU", &first_call, &barrier, &own_files))
        return NULL;
    PyObject *found = PyList_New(0);
    Py_ssize_t count = 0;
    PyFrameObject *frame = (PyFrameObject *)Py_XNewRef((PyObject *)PyEval_GetFrame());
    while (frame) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        bool goes_on = found && (PyObject *)code != barrier;
        if (goes_on && (PyObject *)code == first_call)
            count = PyList_GET_SIZE(found);
        else if (goes_on &&
                 !PyUnicode_Tailmatch(code->co_filename, own_files, 0, PY_SSIZE_T_MAX, -1))
            append(&found, Py_NewRef((PyObject *)frame));
        PyFrameObject *outer = goes_on ? PyFrame_GetBack(frame) : NULL;
        Py_DECREF(code);
        Py_DECREF(frame);
        frame = outer;
    }
    PyObject *within = found && !PyErr_Occurred() ? PyList_GetSlice(found, 0, count) : NULL;
    Py_XDECREF(found);
    return within;
}

PyMethodDef walk_functions[] = {
    {"is_plainly_unshared", is_plainly_unshared, METH_VARARGS, NULL},
    {"objects_in", objects_in, METH_VARARGS, NULL},
    {"list_frames", list_frames, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
