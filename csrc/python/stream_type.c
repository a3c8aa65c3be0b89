/* dpm._core.Stream: a dpm_stream, which for a worker has a dpm_timer. Python owns the socket. */
#include "module.h"

#include <unistd.h>

typedef struct {
    PyObject ob_base;
    dpm_timer *timer;
    pid_t pid; /* a fork has no timer's thread */
    dpm_stream stream;
    byte_buffer held; /* frames that go with the next, which saves a system call each */
} stream_object;

PyObject *create_stream(PyObject *module, PyObject *args)
{
    int socket, is_workers;
    if (!PyArg_ParseTuple(args, "ip", &socket, &is_workers) || !import_numpy())
        return NULL;
    PyTypeObject *type = ((module_state *)PyModule_GetState(module))->stream_type;
    stream_object *self = (stream_object *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->stream.socket = socket;
    self->pid = getpid();
    int status = is_workers ? dpm_timer_create(socket, &self->timer) : DPM_OK;
    return keep_or_raise((PyObject *)self, status);
}

static void deallocate(stream_object *self)
{
    PyTypeObject *type = Py_TYPE(self);
    if (self->pid == getpid())
        dpm_timer_free(self->timer);
    PyMem_Free(self->held.data);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *raise_hangup(void)
{
    PyErr_SetString(PyExc_EOFError, "the dispatcher has hung up");
    return NULL;
}

/* Most frames go at once, and giving up the GIL would cost more than sending them. */
static bool send_parts(int socket, struct iovec *parts, size_t count)
{
    bool is_sent = dpm_stream_send(socket, parts, count, false);
    for (size_t i = 0; is_sent && i < count; i++) {
        if (parts[i].iov_len) {
            WITHOUT_GIL(is_sent, dpm_stream_send(socket, parts + i, count - i, true));
            break;
        }
    }
    return is_sent;
}

/* The first part is left for the frames that are held. */
static PyObject *send_or_hold(stream_object *self, struct iovec *parts, size_t count, bool holds)
{
    size_t before = self->held.size;
    for (size_t i = 1; holds && i < count; i++) {
        if (!add_bytes(&self->held, parts[i].iov_base, parts[i].iov_len)) {
            self->held.size = before;
            return NULL;
        }
    }
    if (holds)
        Py_RETURN_NONE;
    parts[0] = (struct iovec){self->held.data, before};
    self->held.size = 0;
    return send_parts(self->stream.socket, parts, count) ? Py_NewRef(Py_None) : raise_hangup();
}

static PyObject *send_frame(stream_object *self, PyObject *args)
{
    unsigned kind, detail;
    unsigned long long number;
    const char *needs;
    Py_ssize_t needs_bytes, held = 0;
    PyObject *payload, *result = NULL;
    int may_wait = 0;
    if (!PyArg_ParseTuple(args, "IKIy#O!|p", &kind, &number, &detail, &needs, &needs_bytes,
                          &PyList_Type, &payload, &may_wait))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(payload);
    Py_buffer *views = PyMem_Calloc((size_t)count + 1, sizeof *views);
    struct iovec *parts = PyMem_Calloc((size_t)count + 3, sizeof *parts);
    dpm_header header = {kind, detail, number, (size_t)needs_bytes / sizeof(uint64_t), 0};
    for (; views && parts && held < count; held++) {
        if (PyObject_GetBuffer(PyList_GET_ITEM(payload, held), &views[held], PyBUF_SIMPLE) < 0)
            break;
        parts[held + 3] = (struct iovec){views[held].buf, (size_t)views[held].len};
        header.payload_bytes += (size_t)views[held].len;
    }
    if (!views || !parts) {
        PyErr_NoMemory();
    } else if (held == count) {
        if (self->timer && kind == DPM_RESULT)
            header.detail = dpm_timer_stop(self->timer);
        parts[1] = (struct iovec){&header, sizeof header};
        parts[2] = (struct iovec){(void *)needs, (size_t)needs_bytes};
        bool holds = may_wait && self->held.size + header.payload_bytes < DPM_LARGE_BYTES;
        result = send_or_hold(self, parts, (size_t)count + 3, holds);
    }
    while (views && held)
        PyBuffer_Release(&views[--held]);
    PyMem_Free(views);
    PyMem_Free(parts);
    return result;
}

static bool read_into(stream_object *self, void *target, size_t bytes)
{
    bool is_read;
    if (dpm_stream_buffered(&self->stream) >= bytes)
        return dpm_stream_read(&self->stream, target, bytes);
    WITHOUT_GIL(is_read, dpm_stream_read(&self->stream, target, bytes));
    return is_read;
}

/* Pass over bytes for which there is no memory, so that the next frame can be read. */
static PyObject *skip_bytes(stream_object *self, size_t bytes)
{
    char unwanted[DPM_LARGE_BYTES];
    PyErr_Clear();
    for (size_t left = bytes, piece; left; left -= piece) {
        piece = left < sizeof unwanted ? left : sizeof unwanted;
        if (!read_into(self, unwanted, piece))
            return raise_hangup();
    }
    return PyLong_FromSize_t(bytes);
}

/* A large one is an array of bytes, which is writable, and for which NumPy asks for huge pages. */
static PyObject *read_bytes(stream_object *self, size_t bytes)
{
    npy_intp size = (npy_intp)bytes;
    bool is_large = bytes >= DPM_LARGE_BYTES;
    PyObject *object =
        is_large ? PyArray_SimpleNew(1, &size, NPY_UINT8) : PyBytes_FromStringAndSize(NULL, size);
    if (!object)
        return skip_bytes(self, bytes);
    void *data = is_large ? PyArray_DATA((PyArrayObject *)object) : PyBytes_AS_STRING(object);
    if (read_into(self, data, bytes))
        return object;
    Py_DECREF(object);
    return raise_hangup();
}

static PyObject *receive(stream_object *self, PyObject *Py_UNUSED(unused))
{
    for (dpm_header header; read_into(self, &header, sizeof header);) {
        PyObject *needs = read_bytes(self, header.need_count * sizeof(uint64_t));
        PyObject *payload = needs ? read_bytes(self, header.payload_bytes) : NULL;
        Py_XDECREF(needs); /* they are for the dispatcher */
        if (!payload)
            return NULL;
        if (!self->timer || dpm_timer_admit(self->timer, &header))
            return Py_BuildValue("IKN", header.kind, (unsigned long long)header.number, payload);
        Py_DECREF(payload);
    }
    return raise_hangup();
}

/* One call, so that a KeyboardInterrupt cannot leave the answer for the next question. */
static PyObject *ask(stream_object *self, PyObject *args)
{
    unsigned kind;
    unsigned long long number;
    if (!PyArg_ParseTuple(args, "IK", &kind, &number))
        return NULL;
    dpm_header header = {.kind = kind, .number = number};
    if (!send_parts(self->stream.socket, &(struct iovec){&header, sizeof header}, 1) ||
        !read_into(self, &header, sizeof header))
        return raise_hangup();
    return PyBool_FromLong(header.detail);
}

static PyMethodDef methods[] = {
    {"send", FUNCTION(send_frame), METH_VARARGS, NULL},
    {"receive", FUNCTION(receive), METH_NOARGS, NULL},
    {"ask", FUNCTION(ask), METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, (void *)deallocate}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec stream_spec = {"dpm._core.Stream", sizeof(stream_object), 0, SEALED_TYPE, slots};
