/* Batches of calls: packing their items, making the calls, and unpacking the results. */
#include "items.h"

#include <time.h>
#include <unistd.h>

enum { ONE_ARGUMENT, ARGUMENTS, WITH_KEYWORDS };

/* Shared with the Python that a batch calls. */
typedef struct {
    int64_t index;   /* of the present item */
    int64_t is_last; /* set to end the batch after that item */
} progress;

static int to_progress(PyObject *array, void *target)
{
    if (!import_numpy())
        return 0;
    if (!PyByteArray_Check(array) || PyByteArray_GET_SIZE(array) != sizeof(progress)) {
        PyErr_SetString(PyExc_TypeError, "expected a bytearray of two 64-bit integers");
        return 0;
    }
    *(progress **)target = memset(PyByteArray_AS_STRING(array), 0, sizeof(progress));
    return 1;
}

/* Return the error that has been raised, or None. */
static PyObject *catch_error(void)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (!type)
        Py_RETURN_NONE;
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Py_DECREF(type);
    Py_XDECREF(traceback);
    return error;
}

static PyObject *pack_items(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *source;
    Py_ssize_t most;
    progress *at;
    item_writer writer = {0};
    if (!PyArg_ParseTuple(args, "OnO&OOO!", &source, &most, to_progress, &at, &writer.is_plain,
                          &writer.seal, &PyDict_Type, &writer.known))
        return NULL;
    PyObject *items = PyObject_GetIter(source);
    writer.classes = items ? PyList_New(0) : NULL;
    if (!writer.classes) {
        Py_XDECREF(items);
        return NULL;
    }
    byte_buffer starts = {0};
    bool goes_on = true;
    while (add_bytes(&starts, &(uint64_t){writer.bytes.size}, sizeof(uint64_t)) && goes_on) {
        PyObject *item = PyIter_Next(items);
        bool is_written = item && write_item(&writer, item);
        Py_XDECREF(item);
        if (!is_written)
            break;
        goes_on = ++at->index < most && !at->is_last && writer.bytes.size < BATCH_BYTES;
    }
    Py_DECREF(items);
    if (!PyErr_Occurred())
        return Py_BuildValue("NNN", finish_bytes(&writer.bytes), finish_bytes(&starts),
                             writer.classes);
    PyMem_Free(writer.bytes.data);
    PyMem_Free(starts.data);
    Py_DECREF(writer.classes);
    return NULL;
}

static PyObject *unpack_items(PyObject *Py_UNUSED(module), PyObject *args)
{
    item_reader reader = {0};
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "y#O!O", &reader.next, &bytes, &PyList_Type, &reader.classes,
                          &reader.unseal) ||
        !import_numpy())
        return NULL;
    reader.end = reader.next + bytes;
    PyObject *values = PyList_New(0);
    while (values && reader.next < reader.end) {
        PyObject *value = read_item(&reader);
        if (!value)
            break;
        append(&values, value);
    }
    close_reader(&reader);
    return values ? Py_BuildValue("NN", values, catch_error()) : NULL;
}

static PyObject *call_with(PyObject *fn, PyObject *item, int style)
{
    PyObject *args = item, *keywords = NULL;
    if (style == ONE_ARGUMENT)
        return PyObject_CallOneArg(fn, item);
    if (style == WITH_KEYWORDS && !PyArg_ParseTuple(item, "OO!", &args, &PyDict_Type, &keywords))
        return NULL;
    if (PyTuple_Check(args))
        return PyObject_Call(fn, args, keywords);
    return PyErr_Format(PyExc_TypeError, "a call's arguments must be a tuple");
}

/* It ticks every few milliseconds, and reading it costs less than the shortest call. */
static double rough_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* A fine time, in no particular unit. */
static uint64_t ticks(void)
{
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
#endif
}

/* Linux counts a process's writes, also those of C code, of a child and of print. */
typedef struct {
    int descriptor; /* of /proc/self/io, or -1 */
    long long count;
} write_counter;

/* The least that reading that count has taken. No call that writes is much quicker. */
static uint64_t quickest_count = UINT64_MAX;

static bool has_written(write_counter *counter)
{
    char text[256] = {0};
    if (counter->descriptor < 0)
        return false;
    uint64_t started = ticks();
    bool is_read = pread(counter->descriptor, text, sizeof text - 1, 0) > 0;
    uint64_t taken = ticks() - started;
    quickest_count = taken < quickest_count ? taken : quickest_count;
    const char *line = is_read ? strstr(text, "syscw:") : NULL;
    long long before = counter->count;
    counter->count = line ? strtoll(line + strlen("syscw:"), NULL, 10) : before;
    return counter->count != before;
}

/* The function is used again if the guard holds a list of images, and those are true. */
static bool renew(PyObject **fn, PyObject *prepare, PyObject *guard)
{
    if (PyList_GET_SIZE(guard) && are_true(PyList_GET_ITEM(guard, 0)))
        return true;
    Py_XSETREF(*fn, PyErr_Occurred() ? NULL : PyObject_CallNoArgs(prepare));
    return *fn != NULL;
}

static bool make_call(PyObject *called, int style, item_reader *reader, item_writer *writer)
{
    PyObject *item = read_item(reader);
    PyObject *value = item ? call_with(called, item, style) : NULL;
    Py_XDECREF(item);
    bool is_made = value && write_item(writer, value);
    Py_XDECREF(value);
    return is_made;
}

static PyObject *make_calls(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *fn, *prepare, *guard;
    int style;
    double seconds;
    Py_ssize_t bytes;
    progress *at;
    item_reader reader = {0};
    item_writer writer = {0};
    write_counter writes = {0};
    if (!PyArg_ParseTuple(args, "OOO!idiO&y#O!OOO", &fn, &prepare, &PyList_Type, &guard, &style,
                          &seconds, &writes.descriptor, to_progress, &at, &reader.next, &bytes,
                          &PyList_Type, &reader.classes, &reader.unseal, &writer.is_plain,
                          &writer.seal))
        return NULL;
    writer.classes = PyList_New(0);
    if (!writer.classes)
        return NULL;
    reader.end = reader.next + bytes;
    has_written(&writes);
    double deadline = rough_seconds() + seconds;
    uint64_t last = ticks();
    bool wrote = false;
    Py_INCREF(fn);
    while (reader.next < reader.end && (!at->index || renew(&fn, prepare, guard)) &&
           make_call(fn, style, &reader, &writer)) {
        at->index++;
        uint64_t now = ticks();
        if (now - last > quickest_count) {
            wrote = has_written(&writes);
            now = ticks();
        }
        if (wrote || at->is_last || writer.bytes.size >= BATCH_BYTES || rough_seconds() > deadline)
            break;
        last = now;
    }
    wrote = wrote || has_written(&writes);
    PyObject *error = catch_error();
    Py_XDECREF(fn);
    close_reader(&reader);
    return Py_BuildValue("NNNN", finish_bytes(&writer.bytes), writer.classes, error,
                         PyBool_FromLong(wrote));
}

PyMethodDef batch_functions[] = {
    {"pack_items", pack_items, METH_VARARGS, NULL},
    {"unpack_items", unpack_items, METH_VARARGS, NULL},
    {"make_calls", make_calls, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
