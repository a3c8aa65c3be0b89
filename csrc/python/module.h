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

#include "dpm.h"

#include <stdbool.h>

typedef struct {
    PyTypeObject *job_type;
    PyObject *payloads; /* the module dpm._payloads, once it is needed */
} module_state;

/* Set `status` to the result of a call made without the GIL. */
#define WITHOUT_GIL(status, call)                                                                  \
    do {                                                                                           \
        PyThreadState *saved_thread = PyEval_SaveThread();                                         \
        (status) = (call);                                                                         \
        PyEval_RestoreThread(saved_thread);                                                        \
    } while (0)

#define FUNCTION(function) ((PyCFunction)(void (*)(void))(function))

/* Raise the exception for a dpm code, and return NULL. */
PyObject *raise_status(int status);
PyObject *none_or_raise(int status);

bool import_numpy(void);

/* "O&" converters. The array one gives the data of a C-ordered array, or NULL for None. */
int to_comm(PyObject *handle, void *comm);
int to_data(PyObject *array, void *data);

/* A dpm_allocator that calls `make(count)` for an array and keeps it. */
typedef struct {
    PyObject *make, *array;
} array_maker;
void *make_rows(void *maker, size_t count);
PyObject *made_rows(array_maker *maker, int status);

extern PyType_Spec job_spec;
PyObject *create_job(PyObject *module, PyObject *args);
PyObject *arrive_job(PyObject *module, PyObject *unused);
PyObject *exchange(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
