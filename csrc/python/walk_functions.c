/* The walks that every pause makes: over values, and over frames. */
#include "module.h"

#include <frameobject.h>

/* ---- Whether values share anything ---- */

enum { DEEPEST = 32 };

typedef struct {
    uintptr_t start, end;
} extent;

/* Two values share nothing if no two of their extents overlap. A container's is its first byte. */
typedef struct {
    Py_ssize_t items_left;
    extent *extents;
    size_t count;
} plain_walk;

static extent extent_of(PyArrayObject *array)
{
    uintptr_t first = (uintptr_t)PyArray_DATA(array);
    extent found = {first, first + (uintptr_t)PyArray_ITEMSIZE(array)};
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
        *(reach < 0 ? &found.start : &found.end) += (uintptr_t)reach;
    }
    return found;
}

static int by_start(const void *left, const void *right)
{
    const extent *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

static bool are_apart(plain_walk *walk)
{
    if (walk->count > 1)
        qsort(walk->extents, walk->count, sizeof *walk->extents, by_start);
    for (size_t i = 1; i < walk->count; i++)
        if (walk->extents[i].start < walk->extents[i - 1].end)
            return false;
    return true;
}

static bool add_extent(plain_walk *walk, extent found)
{
    extent *extents = dpm_extend(walk->extents, walk->count, sizeof *extents);
    if (!extents)
        return false;
    walk->extents = extents;
    extents[walk->count++] = found;
    /* Look at each doubling, since a walk through what is shared could take very long. */
    return walk->count & (walk->count - 1) || are_apart(walk);
}

/* It runs no Python code, so nothing changes meanwhile. */
static bool add_plain(plain_walk *walk, PyObject *value, int depth) // NOLINT(misc-no-recursion)
{
    if (walk->items_left-- == 0)
        return false;
    if (is_atom(value))
        return true;
    bool is_dict = PyDict_CheckExact(value), is_array = PyArray_CheckExact(value);
    if (!(is_dict || is_array || PyList_CheckExact(value) || PyTuple_CheckExact(value)))
        return PyArray_IsScalar(value, Number);
    if (depth == DEEPEST)
        return false;
    if (Py_REFCNT(value) > 1 && !add_extent(walk, (extent){(uintptr_t)value, (uintptr_t)value + 1}))
        return false;
    if (is_array) {
        PyArrayObject *array = (PyArrayObject *)value;
        return !PyDataType_REFCHK(PyArray_DESCR(array)) &&
               (PyArray_SIZE(array) == 0 || add_extent(walk, extent_of(array)));
    }
    PyObject *key, *item;
    for (Py_ssize_t at = 0; is_dict && PyDict_Next(value, &at, &key, &item);)
        if (!add_plain(walk, key, depth + 1) || !add_plain(walk, item, depth + 1))
            return false;
    for (Py_ssize_t at = 0; !is_dict && at < PySequence_Fast_GET_SIZE(value); at++)
        if (!add_plain(walk, PySequence_Fast_GET_ITEM(value, at), depth + 1))
            return false;
    return true;
}

static PyObject *is_plainly_unshared(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *values;
    plain_walk walk = {.items_left = PY_SSIZE_T_MAX};
    if (!PyArg_ParseTuple(args, "O|n", &values, &walk.items_left) || !import_numpy())
        return NULL;
    bool is_unshared = add_plain(&walk, values, 0) && are_apart(&walk);
    free(walk.extents);
    return PyBool_FromLong(is_unshared);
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
