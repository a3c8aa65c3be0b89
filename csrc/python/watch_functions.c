/* Telling quickly whether some objects are as they were.
 *
 * An *image* has the addresses that each object holds, and any bytes of its own. Whatever those
 * addresses stand for is kept alive, so an equal address is the same object. */
#include "module.h"

/* What Python says of a class. */
typedef enum { CONSTANT, REFERENCES, WITH_FIELDS, OPAQUE } object_kind;

enum { LARGE_DICT = 64 };

typedef struct {
    /* While an image is made. */
    byte_buffer image;
    PyObject *held, *pending, *seen, *set_aside;
    /* While one is compared. */
    const char *next, *end;
} tracer;

/* These return false on an error, or if the image differs. */

static bool trace_bytes(tracer *t, const void *data, size_t bytes)
{
    if (t->held)
        return add_bytes(&t->image, data, bytes);
    if (bytes > (size_t)(t->end - t->next) || (bytes && memcmp(t->next, data, bytes) != 0))
        return false;
    t->next += bytes;
    return true;
}

static bool trace_number(tracer *t, uint64_t number)
{
    return trace_bytes(t, &number, sizeof number);
}

static bool follow(tracer *t, PyObject *value)
{
    if (!value)
        return true;
    bool has_one_holder = Py_REFCNT(value) == 1;
    if (PyList_Append(t->held, value) < 0)
        return false;
    if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value))
        return true;
    if (has_one_holder)
        return PyList_Append(t->pending, value) == 0;
    PyObject *key = PyLong_FromVoidPtr(value);
    Py_ssize_t before = PySet_GET_SIZE(t->seen);
    bool is_noted = key && PySet_Add(t->seen, key) == 0;
    Py_XDECREF(key);
    return is_noted && (PySet_GET_SIZE(t->seen) == before || PyList_Append(t->pending, value) == 0);
}

static bool trace_objects(tracer *t, PyObject *const *objects, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; t->held && i < count; i++)
        if (!follow(t, objects[i]))
            return false;
    return trace_bytes(t, (const void *)objects, (size_t)count * sizeof(PyObject *));
}

static int visit(PyObject *value, void *t)
{
    return !trace_objects(t, &value, 1);
}

static bool trace_dict(tracer *t, PyObject *dict)
{
    PyObject *pair[2];
    bool has_version = false;
#if PY_VERSION_HEX < 0x030C0000
    has_version = PyDict_GET_SIZE(dict) > LARGE_DICT;
    if (!trace_number(t, has_version ? ((PyDictObject *)dict)->ma_version_tag : 0))
        return false;
#endif
    for (Py_ssize_t at = 0; (t->held || !has_version) && PyDict_Next(dict, &at, pair, pair + 1);)
        if (!(has_version ? follow(t, pair[0]) && follow(t, pair[1]) : trace_objects(t, pair, 2)))
            return false;
    return true;
}

static bool trace_array(tracer *t, PyArrayObject *array)
{
    size_t axes = (size_t)PyArray_NDIM(array) * sizeof(npy_intp);
    if (!(trace_objects(t, &(PyObject *){(PyObject *)PyArray_DESCR(array)}, 1) &&
          trace_number(t, (uintptr_t)PyArray_DATA(array)) && trace_number(t, axes) &&
          trace_bytes(t, PyArray_DIMS(array), axes) &&
          trace_bytes(t, PyArray_STRIDES(array), axes)))
        return false;
    if (PyArray_ISONESEGMENT(array) && PyArray_ISOBJECT(array))
        return trace_objects(t, (PyObject **)PyArray_DATA(array), PyArray_SIZE(array));
    if (PyArray_ISONESEGMENT(array) && PyArray_NBYTES(array) < DPM_LARGE_BYTES &&
        !PyDataType_REFCHK(PyArray_DESCR(array)))
        return trace_bytes(t, PyArray_DATA(array), (size_t)PyArray_NBYTES(array));
    return !t->held || PyList_Append(t->set_aside, (PyObject *)array) == 0;
}

/* A function's globals are watched one by one. */
static bool trace_function(tracer *t, PyFunctionObject *fn)
{
    PyObject *parts[] = {fn->func_code, fn->func_defaults, fn->func_kwdefaults, fn->func_closure,
                         fn->func_dict};
    return trace_objects(t, parts, sizeof parts / sizeof(PyObject *));
}

static bool trace_parts(tracer *t, PyObject *value, bool has_fields)
{
    PyTypeObject *type = Py_TYPE(value);
    if (PyList_CheckExact(value))
        return trace_number(t, (uint64_t)PyList_GET_SIZE(value)) &&
               trace_objects(t, PySequence_Fast_ITEMS(value), PyList_GET_SIZE(value));
    if (PyFunction_Check(value))
        return trace_function(t, (PyFunctionObject *)value);
    if (PyDict_Check(value) && !trace_dict(t, value))
        return false;
    if (PyArray_Check(value) && !trace_array(t, (PyArrayObject *)value))
        return false;
    if (has_fields && !trace_bytes(t, value + 1, (size_t)type->tp_basicsize - sizeof *value))
        return false;
    return PyDict_CheckExact(value) || !PyObject_IS_GC(value) ||
           !type->tp_traverse(value, visit, t);
}

static bool trace_object(tracer *t, PyObject *value, bool has_fields)
{
    return trace_bytes(t, &has_fields, 1) && trace_number(t, (uintptr_t)Py_TYPE(value)) &&
           trace_parts(t, value, has_fields);
}

/* A binding is a mapping and a key. With None for the key, it stands for the mapping's length. */
static bool trace_bindings(tracer *t, PyObject *bindings)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(bindings); i++) {
        PyObject *mapping = PyTuple_GetItem(PyList_GET_ITEM(bindings, i), 0);
        PyObject *key = mapping ? PyTuple_GetItem(PyList_GET_ITEM(bindings, i), 1) : NULL;
        if (!key)
            return false;
        bool is_there = key != Py_None && PySequence_Contains(mapping, key) > 0;
        PyObject *value = is_there ? PyObject_GetItem(mapping, key) : NULL;
        uint64_t mark = key == Py_None ? (uint64_t)PyObject_Size(mapping) : (uintptr_t)value;
        bool is_traced =
            trace_number(t, mark) && !(t->held && value && PyList_Append(t->held, value) < 0);
        Py_XDECREF(value);
        if (!is_traced || PyErr_Occurred())
            return false;
    }
    return true;
}

static long kind_of(PyObject *value, PyObject *classify)
{
    if (PyList_CheckExact(value) || PyDict_CheckExact(value) || PyTuple_CheckExact(value))
        return REFERENCES;
    PyObject *verdict = PyObject_CallOneArg(classify, (PyObject *)Py_TYPE(value));
    long kind = verdict ? PyLong_AsLong(verdict) : -1;
    Py_XDECREF(verdict);
    return kind;
}

static bool trace_pending(tracer *t, PyObject *classify, PyObject *objects)
{
    bool is_traced = true;
    for (Py_ssize_t i = 0; is_traced && i < PyList_GET_SIZE(t->pending); i++) {
        PyObject *value = PyList_GET_ITEM(t->pending, i);
        long kind = kind_of(value, classify);
        size_t start = t->image.size;
        if (kind == OPAQUE || kind <= CONSTANT) {
            is_traced = kind == CONSTANT || (kind > 0 && PyList_Append(t->set_aside, value) == 0);
            continue;
        }
        is_traced = trace_object(t, value, kind == WITH_FIELDS);
        if (PyTuple_CheckExact(value)) /* only what it holds can change */
            t->image.size = start;
        else
            is_traced = is_traced && PyList_Append(objects, value) == 0;
    }
    return is_traced;
}

static PyObject *make_image(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *value, *bindings, *classify, *made = NULL;
    if (!PyArg_ParseTuple(args, "OO!O", &value, &PyList_Type, &bindings, &classify) ||
        !import_numpy())
        return NULL;
    tracer t = {.held = PyList_New(0), .pending = PyList_New(0), .seen = PySet_New(NULL)};
    PyObject *objects = PyList_New(0);
    t.set_aside = PyList_New(0);
    if (t.held && t.pending && t.seen && t.set_aside && objects && trace_bindings(&t, bindings) &&
        follow(&t, value) && trace_pending(&t, classify, objects))
        made = Py_BuildValue("(NOOO)O", finish_bytes(&t.image), bindings, objects, t.held,
                             t.set_aside);
    PyMem_Free(t.image.data);
    Py_XDECREF(t.held);
    Py_XDECREF(t.pending);
    Py_XDECREF(t.seen);
    Py_XDECREF(t.set_aside);
    Py_XDECREF(objects);
    return made;
}

static bool is_true_image(PyObject *image)
{
    tracer t = {0};
    if (!PyTuple_Check(image) || PyTuple_GET_SIZE(image) != 4)
        return false;
    PyObject *bindings = PyTuple_GET_ITEM(image, 1), *objects = PyTuple_GET_ITEM(image, 2);
    t.next = PyBytes_AS_STRING(PyTuple_GET_ITEM(image, 0));
    t.end = t.next + PyBytes_GET_SIZE(PyTuple_GET_ITEM(image, 0));
    bool is_same = trace_bindings(&t, bindings);
    for (Py_ssize_t i = 0; is_same && i < PyList_GET_SIZE(objects); i++)
        is_same = t.next < t.end && trace_object(&t, PyList_GET_ITEM(objects, i), t.next[0] != 0);
    return is_same && t.next == t.end;
}

bool are_true(PyObject *images)
{
    Py_ssize_t count = PyList_Size(images), i = 0;
    while (i < count && is_true_image(PyList_GET_ITEM(images, i)))
        i++;
    return i == count;
}

static PyObject *are_true_images(PyObject *Py_UNUSED(module), PyObject *images)
{
    bool is_same = are_true(images);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_same);
}

/* os.getcwd gives up the GIL, and getting it back can cost more than a whole submit. */
static PyObject *working_directory(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    char path[PATH_MAX];
    return PyUnicode_DecodeFSDefault(getcwd(path, sizeof path) ? path : "");
}

static PyObject *on_pages(PyObject *args, bool (*act)(uintptr_t start, size_t bytes))
{
    unsigned long long start, bytes;
    if (!PyArg_ParseTuple(args, "KK", &start, &bytes))
        return NULL;
    return PyBool_FromLong(act((uintptr_t)start, (size_t)bytes));
}

static PyObject *watch_pages(PyObject *Py_UNUSED(module), PyObject *args)
{
    return on_pages(args, dpm_watch_pages);
}

static PyObject *are_pages_unwritten(PyObject *Py_UNUSED(module), PyObject *args)
{
    return on_pages(args, dpm_are_pages_unwritten);
}

static PyObject *release_pages(PyObject *Py_UNUSED(module), PyObject *args)
{
    return on_pages(args, dpm_release_pages);
}

PyMethodDef watch_functions[] = {
    {"make_image", make_image, METH_VARARGS, NULL},
    {"are_true_images", are_true_images, METH_O, NULL},
    {"working_directory", working_directory, METH_NOARGS, NULL},
    {"watch_pages", watch_pages, METH_VARARGS, NULL},
    {"are_pages_unwritten", are_pages_unwritten, METH_VARARGS, NULL},
    {"release_pages", release_pages, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
