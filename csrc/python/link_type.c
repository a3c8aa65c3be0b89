/* dpm._core.Link: a dpm_link, for any thread. */
#include "module.h"

typedef struct {
    PyObject ob_base;
    dpm_link *link;
} link_object;

PyObject *open_link(PyObject *module, PyObject *args)
{
    int reads, writes;
    if (!PyArg_ParseTuple(args, "ii", &reads, &writes))
        return NULL;
    PyTypeObject *type = ((module_state *)PyModule_GetState(module))->link_type;
    link_object *self = (link_object *)type->tp_alloc(type, 0);
    return self ? keep_or_raise((PyObject *)self, dpm_open_link(reads, writes, &self->link)) : NULL;
}

static void deallocate(link_object *self)
{
    PyTypeObject *type = Py_TYPE(self);
    dpm_free_link(self->link);
    type->tp_free(self);
    Py_DECREF(type);
}

int to_link(PyObject *object, void *link)
{
    bool is_link = Py_TYPE(object)->tp_dealloc == (destructor)deallocate;
    *(dpm_link **)link = is_link ? ((link_object *)object)->link : NULL;
    if (!is_link && object != Py_None)
        PyErr_SetString(PyExc_TypeError, "expected a link or None");
    return is_link || object == Py_None;
}

static PyObject *send_frame(link_object *self, PyObject *args)
{
    Py_buffer head, data;
    int status;
    if (!PyArg_ParseTuple(args, "y*y*", &head, &data))
        return NULL;
    WITHOUT_GIL(status, dpm_send_frame(self->link, (dpm_bytes){head.buf, (size_t)head.len},
                                       (dpm_bytes){data.buf, (size_t)data.len}));
    PyBuffer_Release(&head);
    PyBuffer_Release(&data);
    return none_or_raise(status);
}

static PyObject *receive(link_object *self, PyObject *args)
{
    unsigned long long id;
    double seconds;
    int is_interruptible, status;
    dpm_frame frame;
    if (!PyArg_ParseTuple(args, "Kdp", &id, &seconds, &is_interruptible))
        return NULL;
    WITHOUT_GIL(status, dpm_await_frame(self->link, id, seconds, is_interruptible, &frame));
    if (status != DPM_OK)
        return raise_status(status);
    PyObject *whole = PyBytes_FromStringAndSize(frame.whole.data, (Py_ssize_t)frame.whole.size);
    free(frame.whole.data);
    return whole;
}

static PyObject *new_id(link_object *self, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(dpm_new_id(self->link));
}

static PyObject *hang_up(link_object *self, PyObject *Py_UNUSED(unused))
{
    dpm_hang_up(self->link);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"send", FUNCTION(send_frame), METH_VARARGS, NULL},
    {"receive", FUNCTION(receive), METH_VARARGS, NULL},
    {"new_id", FUNCTION(new_id), METH_NOARGS, NULL},
    {"hang_up", FUNCTION(hang_up), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, (void *)deallocate}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec link_spec = {"dpm._core.Link", sizeof(link_object), 0, SEALED_TYPE, slots};
