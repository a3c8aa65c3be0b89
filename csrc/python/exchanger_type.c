/* dpm._core.Exchanger: a dpm_exchanger. */
#include "module.h"

typedef struct {
    PyObject ob_base;
    dpm_exchanger *exchanger;
    bool busy;
} exchanger_object;

PyObject *create_exchanger(PyObject *module, PyObject *args)
{
    MPI_Comm comm;
    int tag, continuous, status;
    if (!PyArg_ParseTuple(args, "O&ip", to_comm, &comm, &tag, &continuous))
        return NULL;
    PyTypeObject *type = ((module_state *)PyModule_GetState(module))->exchanger_type;
    exchanger_object *self = (exchanger_object *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    WITHOUT_GIL(status, dpm_exchanger_create(comm, tag, continuous, &self->exchanger));
    return keep_or_raise((PyObject *)self, status);
}

/* Freeing is collective, so an exchanger that was not closed stays, with its buffers. */
static void deallocate(exchanger_object *self)
{
    PyTypeObject *type = Py_TYPE(self);
    type->tp_free(self);
    Py_DECREF(type);
}

static bool is_usable(exchanger_object *self)
{
    return is_free(self->exchanger, self->busy, "exchanger");
}

static PyObject *set(exchanger_object *self, PyObject *args)
{
    int side, peer;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "iin", &side, &peer, &size))
        return NULL;
    RETURN_BLOCKING(dpm_exchanger_set(self->exchanger, side, peer, (size_t)size));
}

#define PEER_METHOD(name)                                                                          \
    static PyObject *name##_peer(exchanger_object *self, PyObject *args)                           \
    {                                                                                              \
        int side, peer;                                                                            \
        if (!PyArg_ParseTuple(args, "ii", &side, &peer))                                           \
            return NULL;                                                                           \
        RETURN_BLOCKING(dpm_exchanger_##name(self->exchanger, side, peer));                        \
    }
PEER_METHOD(clear)
PEER_METHOD(start)
PEER_METHOD(wait)
PEER_METHOD(cancel)

static PyObject *next_peer(exchanger_object *self, PyObject *args)
{
    int side, after;
    if (!PyArg_ParseTuple(args, "ii", &side, &after) || !is_usable(self))
        return NULL;
    return PyLong_FromLong(dpm_exchanger_next_peer(self->exchanger, side, after));
}

static PyObject *is_active(exchanger_object *self, PyObject *args)
{
    int side, peer;
    if (!PyArg_ParseTuple(args, "ii", &side, &peer) || !is_usable(self))
        return NULL;
    return PyBool_FromLong(dpm_exchanger_is_active(self->exchanger, side, peer));
}

static void release_capsule(PyObject *capsule)
{
    dpm_buffer_release(PyCapsule_GetPointer(capsule, NULL));
}

static PyObject *buffer(exchanger_object *self, PyObject *args)
{
    int side, peer;
    dpm_message bytes;
    dpm_buffer *shared = NULL;
    if (!PyArg_ParseTuple(args, "ii", &side, &peer) || !is_usable(self) || !import_numpy())
        return NULL;
    int status = dpm_exchanger_buffer(self->exchanger, side, peer, &bytes);
    if (status == DPM_OK)
        status = dpm_exchanger_share(self->exchanger, side, peer, &shared);
    if (status != DPM_OK)
        return raise_status(status);
    PyObject *capsule = PyCapsule_New(shared, NULL, release_capsule);
    if (!capsule) {
        dpm_buffer_release(shared);
        return NULL;
    }
    npy_intp size = (npy_intp)bytes.size;
    PyObject *array = PyArray_SimpleNewFromData(1, &size, NPY_UINT8, bytes.data);
    if (!array)
        Py_DECREF(capsule);
    else if (PyArray_SetBaseObject((PyArrayObject *)array, capsule) < 0)
        Py_CLEAR(array);
    return array;
}

static PyObject *wait_any(exchanger_object *self, PyObject *args)
{
    void *excluded;
    int side, count, peer, status;
    if (!PyArg_ParseTuple(args, "iO&i", &side, to_data, &excluded, &count))
        return NULL;
    BLOCKING(status, dpm_exchanger_wait_any(self->exchanger, side, excluded, count, &peer));
    return status == DPM_OK ? PyLong_FromLong(peer) : raise_status(status);
}

static PyObject *discover(exchanger_object *self, PyObject *args)
{
    int side;
    if (!PyArg_ParseTuple(args, "i", &side))
        return NULL;
    RETURN_BLOCKING(dpm_exchanger_discover(self->exchanger, side));
}

static PyObject *cancel_together(exchanger_object *self, PyObject *Py_UNUSED(unused))
{
    RETURN_BLOCKING(dpm_exchanger_cancel_together(self->exchanger));
}

static PyObject *free_exchanger(exchanger_object *self, PyObject *Py_UNUSED(unused))
{
    if (!self->exchanger)
        Py_RETURN_NONE;
    RETURN_BLOCKING(dpm_exchanger_free(&self->exchanger));
}

static PyMethodDef methods[] = {
    {"set", FUNCTION(set), METH_VARARGS, NULL},
    {"clear", FUNCTION(clear_peer), METH_VARARGS, NULL},
    {"start", FUNCTION(start_peer), METH_VARARGS, NULL},
    {"wait", FUNCTION(wait_peer), METH_VARARGS, NULL},
    {"cancel", FUNCTION(cancel_peer), METH_VARARGS, NULL},
    {"next_peer", FUNCTION(next_peer), METH_VARARGS, NULL},
    {"is_active", FUNCTION(is_active), METH_VARARGS, NULL},
    {"buffer", FUNCTION(buffer), METH_VARARGS, NULL},
    {"wait_any", FUNCTION(wait_any), METH_VARARGS, NULL},
    {"discover", FUNCTION(discover), METH_VARARGS, NULL},
    {"cancel_together", FUNCTION(cancel_together), METH_NOARGS, NULL},
    {"free", FUNCTION(free_exchanger), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, (void *)deallocate}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec exchanger_spec = {"dpm._core.Exchanger", sizeof(exchanger_object), 0, SEALED_TYPE,
                              slots};
