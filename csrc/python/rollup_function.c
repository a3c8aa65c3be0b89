/* dpm._core.rollup: a dpm_rollup of bytes, which Python functions combine and decode. */
#include "module.h"

static PyObject *to_bytes(const dpm_message *message)
{
    return PyBytes_FromStringAndSize(message->data, (Py_ssize_t)message->size);
}

/* The function puts an Exception into its result. Anything else that it raises is kept,
 * to be raised again once this rank has done its part in the rollup. */
typedef struct {
    PyObject *function, *type, *error, *traceback;
} combiner;

static int combine_bytes(void *context, const dpm_message *left, const dpm_message *right,
                         dpm_message *result)
{
    combiner *combine = context;
    if (combine->type)
        return 1;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *both =
        PyObject_CallFunction(combine->function, "NN", to_bytes(left), to_bytes(right));
    if (both && PyBytes_Check(both)) {
        result->size = (size_t)PyBytes_GET_SIZE(both);
        result->data = malloc(result->size + 1);
        if (result->data)
            memcpy(result->data, PyBytes_AS_STRING(both), result->size);
        else
            PyErr_NoMemory();
    }
    Py_XDECREF(both);
    PyErr_Fetch(&combine->type, &combine->error, &combine->traceback);
    PyGILState_Release(gil);
    return result->data == NULL;
}

static int roll(MPI_Comm comm, dpm_message own, int flavour, int fanout, combiner *combine,
                double timeout_seconds, dpm_rollup **made)
{
    int status = dpm_rollup_begin_flavoured(comm, own.data, own.size, flavour, own.rank, fanout,
                                            combine->function == Py_None ? NULL : combine_bytes,
                                            combine, timeout_seconds, made);
    return status == DPM_OK ? dpm_rollup_wait(*made) : status;
}

static PyObject *describe_timeout(MPI_Comm comm, const dpm_rollup *made)
{
    int size;
    MPI_Comm_size(comm, &size);
    PyObject *missing = PyList_New(0);
    for (int rank = 0; missing && rank < size; rank++)
        if (dpm_rollup_is_missing(made, rank))
            append(&missing, PyLong_FromLong(rank));
    return Py_BuildValue("NN", decode(dpm_error_message()), missing);
}

static PyObject *collect(const dpm_rollup *made, PyObject *own, PyObject *decoder)
{
    if (dpm_rollup_count(made) == 0)
        Py_RETURN_NONE;
    PyObject *results = PyList_New(dpm_rollup_count(made));
    for (int i = 0; results && i < PyList_GET_SIZE(results); i++) {
        dpm_message part = dpm_rollup_result(made, i);
        int flavour = dpm_rollup_flavour(made, i);
        PyObject *value = part.data == PyBytes_AS_STRING(own) ? Py_NewRef(own) : to_bytes(&part);
        if (value && flavour != 0)
            value = PyObject_CallFunction(decoder, "iN", flavour, value);
        PyList_SET_ITEM(results, i, value);
        if (!value)
            Py_CLEAR(results);
    }
    return results;
}

PyObject *rollup(PyObject *Py_UNUSED(module), PyObject *args)
{
    MPI_Comm comm;
    PyObject *data, *decoder;
    combiner combine = {0};
    dpm_rollup *made = NULL;
    int flavour, root, fanout, status;
    double timeout_seconds;
    if (!PyArg_ParseTuple(args, "O&SiiiOdO", to_comm, &comm, &data, &flavour, &root, &fanout,
                          &combine.function, &timeout_seconds, &decoder))
        return NULL;
    dpm_message own = {root, PyBytes_AS_STRING(data), (size_t)PyBytes_GET_SIZE(data)};
    WITHOUT_GIL(status, roll(comm, own, flavour, fanout, &combine, timeout_seconds, &made));
    PyObject *result = NULL;
    if (combine.type)
        PyErr_Restore(combine.type, combine.error, combine.traceback);
    else if (status == DPM_OK)
        result = collect(made, data, decoder);
    else if (status == DPM_ERR_MEMBER) /* the decoder raises it */
        result = PyObject_CallFunction(decoder, "iy", dpm_rollup_flavour(made, 0), "");
    else
        result = status == DPM_ERR_TIMEOUT ? describe_timeout(comm, made) : raise_status(status);
    dpm_rollup_free(&made);
    return result;
}
