/* dpm._core.exchange. Plain arrays and bytes are labelled here, for speed; the
 * rest goes through dpm._base.payloads. */
#include "module.h"

enum { PLAIN_ARRAY, DESCRIBED_ARRAY, BYTES, BYTEARRAY, PICKLED };
enum { PLAIN_DIMENSIONS = 6, FEW_PAYLOADS = 8 };

/* A label is the first two fields and then a shape or a description. */
typedef struct {
    int kind, type;
    npy_intp shape[PLAIN_DIMENSIONS];
} label;
static const size_t label_head_bytes = offsetof(label, shape);

/* What keeps one payload alive and unchanged in size while it is in flight. */
typedef struct {
    label plain;
    PyObject *data, *long_label;
} packed;

static PyObject *call_payloads(PyObject *module, const char *function, PyObject *argument)
{
    module_state *state = PyModule_GetState(module);
    if (!state->payloads)
        state->payloads = PyImport_ImportModule("dpm._base.payloads");
    if (!state->payloads || !argument)
        return NULL;
    return PyObject_CallMethod(state->payloads, function, "(O)", argument);
}

static bool pack_array(PyObject *module, PyArrayObject *array, packed *keep, dpm_parcel *parcel)
{
    PyArrayObject *ordered = PyArray_GETCONTIGUOUS(array);
    keep->data = (PyObject *)ordered;
    if (!ordered)
        return false;
    parcel->data = PyArray_DATA(ordered);
    parcel->size = (size_t)PyArray_NBYTES(ordered);
    if (PyArray_ISNUMBER(array) && PyArray_ISNOTSWAPPED(array) &&
        PyArray_NDIM(array) <= PLAIN_DIMENSIONS) {
        keep->plain.kind = PLAIN_ARRAY;
        keep->plain.type = PyArray_TYPE(array);
        for (int i = 0; i < PyArray_NDIM(array); i++)
            keep->plain.shape[i] = PyArray_DIM(array, i);
        parcel->label_size += (size_t)PyArray_NDIM(array) * sizeof(npy_intp);
        return true;
    }
    keep->plain.kind = DESCRIBED_ARRAY;
    keep->long_label =
        PyBytes_FromStringAndSize((char *)&keep->plain, (Py_ssize_t)label_head_bytes);
    if (keep->long_label)
        PyBytes_ConcatAndDel(&keep->long_label, call_payloads(module, "describe", keep->data));
    if (!keep->long_label)
        return false;
    parcel->label = PyBytes_AS_STRING(keep->long_label);
    parcel->label_size = (size_t)PyBytes_GET_SIZE(keep->long_label);
    return true;
}

static bool is_raw_array(PyObject *payload)
{
    return PyArray_CheckExact(payload) &&
           PyArray_TYPE((PyArrayObject *)payload) < NPY_NTYPES_LEGACY &&
           !PyDataType_REFCHK(PyArray_DESCR((PyArrayObject *)payload));
}

static bool pack(PyObject *module, PyObject *payload, packed *keep, dpm_parcel *parcel)
{
    parcel->label = &keep->plain;
    parcel->label_size = label_head_bytes;
    if (is_raw_array(payload))
        return pack_array(module, (PyArrayObject *)payload, keep, parcel);
    keep->plain.kind = BYTES;
    if (PyByteArray_CheckExact(payload)) {
        keep->plain.kind = BYTEARRAY;
        keep->data = PyMemoryView_FromObject(payload); /* a view forbids resizing */
        parcel->data = PyByteArray_AS_STRING(payload);
        parcel->size = (size_t)PyByteArray_GET_SIZE(payload);
        return keep->data != NULL;
    }
    if (PyBytes_CheckExact(payload) || PyMemoryView_Check(payload)) {
        keep->data = PyBytes_FromObject(payload);
    } else {
        keep->plain.kind = PICKLED;
        keep->data = call_payloads(module, "dumps", payload);
    }
    if (!keep->data)
        return false;
    parcel->data = PyBytes_AS_STRING(keep->data);
    parcel->size = (size_t)PyBytes_GET_SIZE(keep->data);
    return true;
}

/* Turn the pending exception into a problem that every rank can raise. One that is no
 * Exception, such as KeyboardInterrupt, also stays pending. */
static int problem_from_exception(int rank, PyObject *destination)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *text = PyUnicode_FromFormat("rank %d cannot send to %R: %s: %S", rank, destination,
                                          ((PyTypeObject *)type)->tp_name, error);
    const char *message = text ? PyUnicode_AsUTF8(text) : NULL;
    int code = PyErr_GivenExceptionMatches(type, PyExc_MemoryError)     ? DPM_ERR_MEMORY
               : PyErr_GivenExceptionMatches(type, PyExc_OverflowError) ? DPM_ERR_ARGUMENT
                                                                        : DPM_ERR_TYPE;
    dpm_set_message("%s", message ? message : "a payload cannot be sent");
    PyErr_Clear();
    Py_XDECREF(text);
    if (!PyErr_GivenExceptionMatches(type, PyExc_Exception)) {
        PyErr_Restore(type, error, traceback);
        return code;
    }
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return code;
}

static int pack_all(PyObject *module, PyObject *payloads, int rank, packed *keeps,
                    dpm_parcel *parcels, int count)
{
    PyObject *destination, *payload;
    Py_ssize_t position = 0;
    for (int i = 0; i < count; i++) {
        if (!PyDict_Next(payloads, &position, &destination, &payload))
            return dpm_fail(DPM_ERR_USAGE, "rank %d changed its payloads during the exchange",
                            rank);
        Py_INCREF(destination);
        Py_INCREF(payload);
        int problem = DPM_OK;
        if (!PyArg_Parse(destination, "i", &parcels[i].rank) ||
            !pack(module, payload, &keeps[i], &parcels[i]))
            problem = problem_from_exception(rank, destination);
        Py_DECREF(destination);
        Py_DECREF(payload);
        DPM_TRY(problem);
    }
    return DPM_OK;
}

/* Make the object that an arrival is received into, and point the arrival at it. */
static PyObject *make_room(PyObject *module, dpm_parcel *arrival)
{
    const label *head = arrival->label;
    size_t tail_bytes = arrival->label_size - label_head_bytes;
    PyObject *room = NULL;
    if (head->kind == PLAIN_ARRAY) {
        room = PyArray_SimpleNew((int)(tail_bytes / sizeof(npy_intp)), head->shape, head->type);
    } else if (head->kind == DESCRIBED_ARRAY) {
        PyObject *text =
            PyBytes_FromStringAndSize((const char *)head->shape, (Py_ssize_t)tail_bytes);
        room = call_payloads(module, "allocate", text);
        Py_XDECREF(text);
    } else if (head->kind == BYTEARRAY) {
        room = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)arrival->size);
        arrival->data = room ? PyByteArray_AS_STRING(room) : NULL;
        return room;
    } else {
        room = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)arrival->size);
        arrival->data = room ? PyBytes_AS_STRING(room) : NULL;
        return room;
    }
    arrival->data = room ? PyArray_DATA((PyArrayObject *)room) : NULL;
    return room;
}

static bool store(PyObject *result, int source, PyObject *value)
{
    PyObject *key = value ? PyLong_FromLong(source) : NULL;
    bool stored = key && PyDict_SetItem(result, key, value) == 0;
    Py_XDECREF(key);
    Py_XDECREF(value);
    return stored;
}

/* Unpickling runs the user's code, which may exchange, so it comes after all else. */
static bool unpickle(PyObject *module, PyObject *result, PyObject *sources)
{
    for (Py_ssize_t i = 0; sources && i < PyList_GET_SIZE(sources); i++) {
        PyObject *source = PyList_GET_ITEM(sources, i);
        PyObject *value = call_payloads(module, "loads", PyDict_GetItem(result, source));
        if (!store(result, (int)PyLong_AsLong(source), value))
            return false;
    }
    return true;
}

static bool note_pickled(PyObject **sources, int source)
{
    if (!*sources)
        *sources = PyList_New(0);
    if (*sources)
        append(sources, PyLong_FromLong(source));
    return *sources != NULL;
}

static PyObject *receive(PyObject *module, dpm_exchange_state *state, dpm_parcel *arrivals,
                         int count)
{
    PyObject *result = PyDict_New(), *pickled = NULL;
    bool fine = result != NULL;
    for (int i = 0; fine && i < count; i++) {
        fine = store(result, arrivals[i].rank, make_room(module, &arrivals[i]));
        if (!fine)
            arrivals[i].data = NULL;
        else if (((const label *)arrivals[i].label)->kind == PICKLED)
            fine = note_pickled(&pickled, arrivals[i].rank);
    }
    int status;
    if (dpm_delivery_waits(state))
        WITHOUT_GIL(status, dpm_deliver(state));
    else
        status = dpm_deliver(state);
    if (fine && status != DPM_OK)
        fine = raise_status(status) != NULL;
    if (!fine || !unpickle(module, result, pickled))
        Py_CLEAR(result);
    Py_XDECREF(pickled);
    return result;
}

static PyObject *exchange_on(PyObject *module, dpm_exchange_state *state, int rank,
                             PyObject *payloads, dpm_method method, int problem)
{
    int count = problem == DPM_OK ? (int)PyDict_GET_SIZE(payloads) : 0, arrival_count = 0, status;
    packed few_keeps[FEW_PAYLOADS], *keeps = few_keeps;
    dpm_parcel few_parcels[FEW_PAYLOADS], *parcels = few_parcels, *arrivals = NULL;
    if (count > FEW_PAYLOADS) {
        keeps = PyMem_Malloc((size_t)count * (sizeof *keeps + sizeof *parcels));
        parcels = keeps ? (dpm_parcel *)(keeps + count) : NULL;
    }
    if (!keeps) {
        problem = dpm_no_memory();
        count = 0;
    }
    for (int i = 0; i < count; i++)
        keeps[i] = (packed){0};
    if (problem == DPM_OK)
        problem = pack_all(module, payloads, rank, keeps, parcels, count);
    PyObject *type, *interrupt, *traceback, *result = NULL;
    PyErr_Fetch(&type, &interrupt, &traceback); /* the wait runs Python's signal handlers */
    WITHOUT_GIL(status,
                dpm_announce(state, method, parcels, count, problem, &arrivals, &arrival_count));
    if (type)
        PyErr_Restore(type, interrupt, traceback);
    else if (status == DPM_OK)
        result = receive(module, state, arrivals, arrival_count);
    else
        raise_status(status);
    for (int i = 0; i < count; i++) {
        Py_XDECREF(keeps[i].data);
        Py_XDECREF(keeps[i].long_label);
    }
    if (keeps != few_keeps)
        PyMem_Free(keeps);
    return result;
}

PyObject *exchange(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    MPI_Comm comm;
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "exchange takes payloads, a handle and a method");
    long method = PyLong_AsLong(args[2]);
    if (method < DPM_METHOD_AUTO || method > DPM_METHOD_NBX)
        return PyErr_Format(PyExc_ValueError, "no such method");
    if (!to_comm(args[1], (void *)&comm) || !import_numpy())
        return NULL;
    dpm_exchange_state *state = NULL;
    int status;
    if (dpm_is_last_private_comm(comm))
        status = dpm_exchange_state_of(comm, &state);
    else
        WITHOUT_GIL(status, dpm_exchange_state_of(comm, &state));
    if (status != DPM_OK)
        return raise_status(status);
    int rank = state->private_comm->rank;
    if (!PyDict_Check(args[0]))
        status = dpm_fail(DPM_ERR_TYPE, "rank %d passed a %s, not a dict from rank to payload",
                          rank, Py_TYPE(args[0])->tp_name);
    return exchange_on(module, state, rank, args[0], (dpm_method)method, status);
}
