/* The conversions between Python and C, of values and of errors, that the whole extension uses. */
#define DPM_DEFINES_NUMPY_API
#include "module.h"

const char **to_strings(PyObject *tuple)
{
    const char **strings =
        (const char **)PyMem_Calloc((size_t)PyTuple_GET_SIZE(tuple) + 1, sizeof(char *));
    if (!strings)
        return (const char **)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++) {
        if (PyBytes_AsStringAndSize(PyTuple_GET_ITEM(tuple, i), (char **)&strings[i], NULL) < 0) {
            PyMem_Free((void *)strings);
            return NULL;
        }
    }
    return strings;
}

PyObject *decode(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

void append(PyObject **list, PyObject *item)
{
    if (!item || PyList_Append(*list, item) < 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

PyObject *raise_status(int status)
{
    if (status == DPM_ERR_INTERRUPTED && PyErr_Occurred())
        return NULL;
    PyObject *message = decode(dpm_error_message());
    PyObject *errors = message ? PyImport_ImportModule("dpm._base.errors") : NULL;
    PyObject *error =
        errors ? PyObject_CallMethod(errors, "from_code", "iO", status, message) : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(errors);
    Py_XDECREF(message);
    return NULL;
}

PyObject *none_or_raise(int status)
{
    return status == DPM_OK ? Py_NewRef(Py_None) : raise_status(status);
}

PyObject *keep_or_raise(PyObject *object, int status)
{
    if (status == DPM_OK)
        return object;
    Py_DECREF(object);
    return raise_status(status);
}

bool is_free(const void *handle, bool busy, const char *kind)
{
    if (handle && !busy)
        return true;
    raise_status(dpm_fail(DPM_ERR_USAGE, "the %s is %s", kind,
                          handle ? "in use by another thread" : "closed"));
    return false;
}

bool import_numpy(void)
{
    return PyArray_ImportNumPyAPI() == 0;
}

int to_comm(PyObject *handle, void *comm)
{
    long number = PyLong_AsLong(handle);
    if (number == -1 && PyErr_Occurred())
        return 0;
    int status = dpm_require_mpi();
    if (status != DPM_OK) {
        raise_status(status);
        return 0;
    }
    *(MPI_Comm *)comm = dpm_comm_from_handle((dpm_fint)number);
    return 1;
}

int to_data(PyObject *array, void *data)
{
    if (!import_numpy())
        return 0;
    if (array != Py_None &&
        !(PyArray_Check(array) && PyArray_IS_C_CONTIGUOUS((PyArrayObject *)array))) {
        PyErr_SetString(PyExc_TypeError, "expected a C-ordered array or None");
        return 0;
    }
    *(void **)data = array == Py_None ? NULL : PyArray_DATA((PyArrayObject *)array);
    return 1;
}

void *make_rows(void *maker, size_t count)
{
    array_maker *rows = maker;
    void *data = NULL;
    PyGILState_STATE gil = PyGILState_Ensure();
    rows->array = PyObject_CallFunction(rows->make, "n", (Py_ssize_t)count);
    if (!rows->array || !to_data(rows->array, (void *)&data))
        PyErr_Fetch(&rows->type, &rows->error, &rows->traceback);
    PyGILState_Release(gil);
    return data;
}

PyObject *made_rows(array_maker *maker, int status)
{
    if (maker->type) {
        PyErr_Restore(maker->type, maker->error, maker->traceback);
        if (!PyErr_ExceptionMatches(PyExc_Exception)) { /* an interrupt */
            Py_XDECREF(maker->array);
            return NULL;
        }
        PyErr_Clear(); /* the core has reported it, on every rank */
    }
    if (status == DPM_OK)
        return maker->array ? maker->array : Py_NewRef(Py_None);
    Py_XDECREF(maker->array);
    return raise_status(status);
}

bool enlarge(byte_buffer *buffer, size_t more)
{
    size_t room = 2 * buffer->room + more + 256;
    char *data = PyMem_Realloc(buffer->data, room);
    if (data)
        *buffer = (byte_buffer){data, buffer->size, room};
    else
        PyErr_NoMemory();
    return data != NULL;
}

PyObject *finish_bytes(byte_buffer *buffer)
{
    PyObject *bytes = PyBytes_FromStringAndSize(buffer->data, (Py_ssize_t)buffer->size);
    PyMem_Free(buffer->data);
    *buffer = (byte_buffer){0};
    return bytes;
}
