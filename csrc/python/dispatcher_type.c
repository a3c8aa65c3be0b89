/* dpm._core.Dispatcher: a dpm_dispatcher. */
#include "module.h"

typedef struct {
    PyObject ob_base;
    dpm_dispatcher *dispatcher;
    bool busy;
} dispatcher_object;

PyObject *create_dispatcher(PyObject *module, PyObject *args)
{
    int tasks, results, wakeup;
    if (!PyArg_ParseTuple(args, "iii", &tasks, &results, &wakeup))
        return NULL;
    PyTypeObject *type = ((module_state *)PyModule_GetState(module))->dispatcher_type;
    dispatcher_object *self = (dispatcher_object *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    int status = dpm_dispatcher_create(tasks, results, wakeup, &self->dispatcher);
    return keep_or_raise((PyObject *)self, status);
}

static void deallocate(dispatcher_object *self)
{
    PyTypeObject *type = Py_TYPE(self);
    dpm_dispatcher_free(self->dispatcher);
    type->tp_free(self);
    Py_DECREF(type);
}

static bool is_usable(dispatcher_object *self)
{
    return is_free(self->dispatcher, self->busy, "dispatcher");
}

static PyObject *run(dispatcher_object *self, PyObject *args)
{
    double seconds;
    if (!PyArg_ParseTuple(args, "d", &seconds))
        return NULL;
    RETURN_BLOCKING(dpm_dispatcher_run(self->dispatcher, seconds));
}

static PyObject *add(dispatcher_object *self, PyObject *args)
{
    unsigned long long number;
    int socket;
    Py_ssize_t most_tasks;
    if (!PyArg_ParseTuple(args, "Kin", &number, &socket, &most_tasks) || !is_usable(self))
        return NULL;
    return none_or_raise(dpm_dispatcher_add(self->dispatcher, number, socket, (size_t)most_tasks));
}

static PyObject *pause_worker(dispatcher_object *self, PyObject *args)
{
    unsigned long long number;
    int is_paused;
    if (!PyArg_ParseTuple(args, "Kp", &number, &is_paused) || !is_usable(self))
        return NULL;
    dpm_dispatcher_pause(self->dispatcher, number, is_paused);
    Py_RETURN_NONE;
}

static PyObject *remove_worker(dispatcher_object *self, PyObject *args)
{
    unsigned long long number;
    int may_retry;
    dpm_loss loss;
    if (!PyArg_ParseTuple(args, "Kp", &number, &may_retry) || !is_usable(self))
        return NULL;
    int status = dpm_dispatcher_remove(self->dispatcher, number, may_retry, &loss);
    if (status != DPM_OK)
        return raise_status(status);
    return Py_BuildValue("KNy#", (unsigned long long)loss.task, PyBool_FromLong(loss.is_repeated),
                         loss.note, (Py_ssize_t)loss.note_bytes);
}

static PyObject *describe(dispatcher_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    dpm_dispatcher_facts facts = dpm_dispatcher_describe(self->dispatcher);
    dpm_worker_facts *workers = PyMem_Calloc(facts.worker_count + 1, sizeof *workers);
    if (!workers)
        return PyErr_NoMemory();
    dpm_dispatcher_list_workers(self->dispatcher, workers);
    PyObject *rows = PyList_New(0);
    for (const dpm_worker_facts *w = workers; rows && w < workers + facts.worker_count; w++)
        append(&rows,
               Py_BuildValue("KKdN", (unsigned long long)w->number, (unsigned long long)w->task,
                             w->idle_seconds, PyBool_FromLong(w->has_gone)));
    PyMem_Free(workers);
    return Py_BuildValue("NnN", PyBool_FromLong(facts.has_caller), (Py_ssize_t)facts.waiting_count,
                         rows);
}

static PyMethodDef methods[] = {
    {"run", FUNCTION(run), METH_VARARGS, NULL},
    {"add", FUNCTION(add), METH_VARARGS, NULL},
    {"pause", FUNCTION(pause_worker), METH_VARARGS, NULL},
    {"remove", FUNCTION(remove_worker), METH_VARARGS, NULL},
    {"describe", FUNCTION(describe), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, (void *)deallocate}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec dispatcher_spec = {"dpm._core.Dispatcher", sizeof(dispatcher_object), 0, SEALED_TYPE,
                               slots};
