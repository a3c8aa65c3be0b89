/* dpm._core.Job: a dpm_job. The stub, dpm/_core.pyi, describes the methods. */
#ifndef DPM_JOB_TYPE_H
#define DPM_JOB_TYPE_H

#include "module.h"

typedef struct {
    PyObject ob_base;
    dpm_job *job;
    bool busy;
    PyObject *greeting; /* the arrays that the job's greeting points into */
    dpm_save *save;     /* that is being written, with the function to call once it counts */
    PyObject *on_commit;
    PyObject *link; /* that the job reports through */
} job_object;

static inline bool is_usable(job_object *self)
{
    return is_free(self->job, self->busy, "job");
}

#define WORLD dpm_job_world(self->job)
#define FACTS dpm_job_describe(self->job)

/* As BLOCKING, in a method that has checked is_usable and has things to release. */
#define UNLOCKED(status, call)                                                                     \
    do {                                                                                           \
        self->busy = true;                                                                         \
        WITHOUT_GIL(status, call);                                                                 \
        self->busy = false;                                                                        \
    } while (0)

/* A method without arguments or result. */
#define BLOCKING_METHOD(name, call)                                                                \
    static PyObject *name(job_object *self, PyObject *Py_UNUSED(unused))                           \
    {                                                                                              \
        RETURN_BLOCKING(call);                                                                     \
    }

extern PyMethodDef job_pool_methods[], job_step_methods[], job_data_methods[], job_store_methods[],
    job_link_methods[], job_watchdog_methods[];

#endif
