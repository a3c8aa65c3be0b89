/* dpm._core.Job: a dpm_job. The stub, dpm/_core.pyi, describes the methods. */
#ifndef DPM_JOB_TYPE_H
#define DPM_JOB_TYPE_H

#include "module.h"

#include "job.h"

typedef struct {
    PyObject ob_base;
    dpm_job *job;
    bool busy;
    PyObject *greeting; /* the arrays that job->greeting points into */
    dpm_bytes *parts;
} job_object;

static inline bool is_usable(job_object *self)
{
    return is_free(self->job, self->busy, "job");
}

extern PyMethodDef job_pool_methods[], job_step_methods[], job_data_methods[];

#endif
