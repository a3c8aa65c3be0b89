/* Making and freeing a dpm._core.Job, and its attributes. */
#include "job_type.h"

static job_object *allocate(PyObject *module)
{
    PyTypeObject *type = ((module_state *)PyModule_GetState(module))->job_type;
    return (job_object *)type->tp_alloc(type, 0);
}

PyObject *create_job(PyObject *module, PyObject *args)
{
    MPI_Comm comm;
    int size, leavers, keep_root, status;
    long long wanted = 0;
    if (!PyArg_ParseTuple(args, "O&iip|L", to_comm, &comm, &size, &leavers, &keep_root, &wanted))
        return NULL;
    job_object *self = allocate(module);
    if (!self)
        return NULL;
    WITHOUT_GIL(status, dpm_job_create_for(comm, size, (dpm_leavers)leavers, keep_root, wanted,
                                           &self->job));
    return keep_or_raise((PyObject *)self, status);
}

PyObject *arrive_job(PyObject *module, PyObject *Py_UNUSED(unused))
{
    int status;
    job_object *self = allocate(module);
    if (!self)
        return NULL;
    WITHOUT_GIL(status, dpm_job_arrive(&self->job));
    return keep_or_raise((PyObject *)self, status);
}

/* Closing is collective, so an open job is left as it is, with what it points to. */
static void deallocate(job_object *self)
{
    PyTypeObject *type = Py_TYPE(self);
    if (!self->job && !dpm_has_abandoned_spawn())
        Py_XDECREF(self->greeting);
    if (!self->save)
        Py_XDECREF(self->on_commit);
    Py_XDECREF(self->link);
    type->tp_free(self);
    Py_DECREF(type);
}

#define GETTER(name, value)                                                                        \
    static PyObject *get_##name(job_object *self, void *Py_UNUSED(closure))                        \
    {                                                                                              \
        return is_usable(self) ? (value) : NULL;                                                   \
    }
#define ATTRIBUTE(name) {#name, (getter)get_##name, NULL, NULL, NULL}

GETTER(state, PyLong_FromLong(dpm_job_state(self->job)))
GETTER(rank, PyLong_FromLong(dpm_job_rank(self->job)))
GETTER(size, PyLong_FromLong(dpm_job_size(self->job)))
GETTER(id, PyLong_FromLong(dpm_job_id(self->job)))
GETTER(generation, PyLong_FromLong(dpm_job_generation(self->job)))
GETTER(stall_seconds, PyFloat_FromDouble(FACTS.stall_seconds))
GETTER(awaited_size, PyLong_FromLong(FACTS.awaited_size))
GETTER(held_size, PyLong_FromLong(dpm_held_size(WORLD)))
GETTER(old_size, PyLong_FromLong(FACTS.old_size))
GETTER(size_limit, PyLong_FromLong(FACTS.size_limit))
GETTER(is_drained, PyBool_FromLong(FACTS.is_drained))
GETTER(is_admitting, PyBool_FromLong(FACTS.is_admitting))
GETTER(is_asker, PyBool_FromLong(dpm_job_is_asker(self->job)))
GETTER(process_count, PyLong_FromLong(FACTS.process_count))
GETTER(has_joiners, PyBool_FromLong(FACTS.has_joiners))
GETTER(has_leavers, PyBool_FromLong(FACTS.has_leavers))
GETTER(inner, PyLong_FromLong(dpm_comm_to_handle(FACTS.inner)))
GETTER(pool, PyLong_FromLong(dpm_comm_to_handle(FACTS.pool)))

/* Python may make communicators from it. */
static PyObject *get_transit(job_object *self, void *Py_UNUSED(closure))
{
    int status;
    BLOCKING(status, dpm_finish_comm(WORLD));
    return status == DPM_OK ? PyLong_FromLong(dpm_comm_to_handle(FACTS.transit))
                            : raise_status(status);
}

static PyGetSetDef attributes[] = {
    ATTRIBUTE(state),         ATTRIBUTE(rank),
    ATTRIBUTE(size),          ATTRIBUTE(id),
    ATTRIBUTE(generation),    ATTRIBUTE(stall_seconds),
    ATTRIBUTE(inner),         ATTRIBUTE(transit),
    ATTRIBUTE(pool),          ATTRIBUTE(has_joiners),
    ATTRIBUTE(has_leavers),   ATTRIBUTE(is_asker),
    ATTRIBUTE(awaited_size),  ATTRIBUTE(held_size),
    ATTRIBUTE(process_count), ATTRIBUTE(size_limit),
    ATTRIBUTE(is_drained),    ATTRIBUTE(old_size),
    ATTRIBUTE(is_admitting),  {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, (void *)deallocate},
    {Py_tp_getset, attributes},
    {0, NULL},
};

PyType_Spec job_spec = {"dpm._core.Job", sizeof(job_object), 0, SEALED_TYPE, slots};

int add_job_methods(PyTypeObject *type)
{
    PyMethodDef *tables[] = {job_pool_methods,  job_step_methods, job_data_methods,
                             job_store_methods, job_link_methods, job_watchdog_methods};
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++) {
        for (PyMethodDef *method = tables[i]; method->ml_name; method++) {
            PyObject *descriptor = PyDescr_NewMethod(type, method);
            int status =
                descriptor ? PyDict_SetItemString(type->tp_dict, method->ml_name, descriptor) : -1;
            Py_XDECREF(descriptor);
            if (status < 0)
                return -1;
        }
    }
    PyType_Modified(type);
    return 0;
}
