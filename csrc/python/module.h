/* dpm._core: converts arguments, releases the GIL and raises. Communicators cross
 * as Fortran handles, so building needs no mpi4py. */
#ifndef DPM_MODULE_H
#define DPM_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* Callers run import_numpy first. Importing the extension must not
 * import NumPy, because a newcomer does so before it has its environment. */
#define PY_ARRAY_UNIQUE_SYMBOL dpm_numpy_api
#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#ifndef DPM_DEFINES_NUMPY_API
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "bindings.h"

typedef struct {
    PyTypeObject *job_type, *clock_type, *exchanger_type, *dispatcher_type, *stream_type,
        *link_type;
    PyObject *payloads; /* the module dpm._base.payloads, once it is needed */
} module_state;

/* Set `status` to the result of a call made without the GIL. */
#define WITHOUT_GIL(status, call)                                                                  \
    do {                                                                                           \
        PyThreadState *saved_thread = PyEval_SaveThread();                                         \
        (status) = (call);                                                                         \
        PyEval_RestoreThread(saved_thread);                                                        \
    } while (0)

/* Make a call that may block, in a method whose `self` has `busy` and is_usable(). */
#define BLOCKING(status, call)                                                                     \
    do {                                                                                           \
        if (!is_usable(self))                                                                      \
            return NULL;                                                                           \
        self->busy = true;                                                                         \
        WITHOUT_GIL(status, call);                                                                 \
        self->busy = false;                                                                        \
    } while (0)

#define RETURN_BLOCKING(call)                                                                      \
    do {                                                                                           \
        int returned;                                                                              \
        BLOCKING(returned, call);                                                                  \
        return none_or_raise(returned);                                                            \
    } while (0)

#define SEALED_TYPE                                                                                \
    (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE)
#define FUNCTION(function) ((PyCFunction)(void (*)(void))(function))

/* conversions.c */

/* Raise the exception for a dpm code, and return NULL. */
PyObject *raise_status(int status);
PyObject *none_or_raise(int status);
PyObject *keep_or_raise(PyObject *object, int status); /* takes over the reference */

/* Raise, and return false, unless the `kind` of object is open and not in use. */
bool is_free(const void *handle, bool busy, const char *kind);

bool import_numpy(void);

/* "O&" converters. The array one gives the data of a C-ordered array, or NULL for None. */
int to_comm(PyObject *handle, void *comm);
int to_data(PyObject *array, void *data);

/* A dpm_allocator that calls `make(count)` for an array and keeps it. */
typedef struct {
    PyObject *make, *array;
    PyObject *type, *error, *traceback; /* what `make` raised */
} array_maker;
void *make_rows(void *maker, size_t count);
PyObject *made_rows(array_maker *maker, int status);

/* A NULL-terminated list that points into a tuple of bytes. Free it with PyMem_Free. */
const char **to_strings(PyObject *tuple);

/* Takes over the item. If that is NULL or cannot be added, the list is cleared. */
void append(PyObject **list, PyObject *item);

/* Bytes that grow. Free `data` with PyMem_Free. */
typedef struct {
    char *data;
    size_t size, room;
} byte_buffer;
bool enlarge(byte_buffer *buffer, size_t more);

/* Return the place of that many further bytes, or raise. */
static inline char *extend(byte_buffer *buffer, size_t bytes)
{
    if (buffer->size + bytes >= buffer->room && !enlarge(buffer, bytes))
        return NULL;
    buffer->size += bytes;
    return buffer->data + buffer->size - bytes;
}

static inline bool add_bytes(byte_buffer *buffer, const void *data, size_t bytes)
{
    char *place = extend(buffer, bytes);
    if (place && bytes)
        memcpy(place, data, bytes);
    return place != NULL;
}

/* Return a bytes object, and free the buffer. */
PyObject *finish_bytes(byte_buffer *buffer);

/* Text from the core, which may have been cut inside a character. */
PyObject *decode(const char *text);

/* The types and functions that module.c offers */

/* Takes over the clock, which may be NULL for want of memory. */
PyObject *wrap_clock(module_state *state, dpm_clock *clock);
PyObject *create_clock(PyObject *module, PyObject *args);
PyObject *create_exchanger(PyObject *module, PyObject *args);
PyObject *create_dispatcher(PyObject *module, PyObject *args);
PyObject *create_stream(PyObject *module, PyObject *args);
PyObject *open_link(PyObject *module, PyObject *args);
int to_link(PyObject *object, void *link); /* an "O&" converter, which gives NULL for None */
PyObject *rollup(PyObject *module, PyObject *args);
PyObject *audit_files(PyObject *module, PyObject *listener);
PyObject *list_outputs(PyObject *module, PyObject *unused);
bool are_true(PyObject *images); /* a list from make_image; false also if it has raised */

static inline bool is_atom(PyObject *value)
{
    return PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyUnicode_CheckExact(value) ||
           value == Py_None || PyBool_Check(value) || PyBytes_CheckExact(value) ||
           PyComplex_CheckExact(value);
}

/* A split's capsule, and an array of any strides or None. Raises if it returns false. */
bool to_part(PyObject *split, PyObject *array, dpm_part *part);

extern PyMethodDef settings_functions[], split_functions[], batch_functions[], set_functions[],
    watch_functions[], walk_functions[], flat_functions[], signal_functions[], store_functions[];
extern PyType_Spec job_spec, clock_spec, exchanger_spec, dispatcher_spec, stream_spec, link_spec;
int add_job_methods(PyTypeObject *type);
PyObject *create_job(PyObject *module, PyObject *args);
PyObject *arrive_job(PyObject *module, PyObject *unused);
PyObject *exchange(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
