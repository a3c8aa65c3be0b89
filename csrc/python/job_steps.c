/* The methods of dpm._core.Job by which members step, plan, stop and recover. */
#include "job_type.h"

/* ---- Steps and plans ---- */

static PyObject *step(job_object *self, PyObject *const *args, Py_ssize_t count)
{
    int planned = count ? (int)PyLong_AsLong(args[0]) : 0, actions = 0, status;
    if (planned < 0 || !is_usable(self))
        return NULL;
    bool is_counted = dpm_job_count_step(self->job);
    if (is_counted && !planned)
        return PyLong_FromLong(0);
    BLOCKING(status, dpm_job_reach_safe_point(self->job, is_counted, planned, &actions));
    return status == DPM_OK ? PyLong_FromLong(actions) : raise_status(status);
}

static PyObject *longest_or_raise(job_object *self, int status)
{
    return status == DPM_OK ? PyFloat_FromDouble(FACTS.longest) : raise_status(status);
}

static PyObject *open_loop(job_object *self, PyObject *args)
{
    const char *call;
    long long first;
    int resuming, status;
    double longest;
    if (!PyArg_ParseTuple(args, "sLpd", &call, &first, &resuming, &longest))
        return NULL;
    BLOCKING(status, dpm_open_loop(WORLD, call, first, resuming, longest));
    return longest_or_raise(self, status);
}

static PyObject *enter_loop(job_object *self, PyObject *args)
{
    long long step;
    if (!PyArg_ParseTuple(args, "L", &step) || !is_usable(self))
        return NULL;
    dpm_enter_loop(WORLD, step);
    Py_RETURN_NONE;
}

static PyObject *lift_limit(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    dpm_job_lift_limit(self->job);
    Py_RETURN_NONE;
}

static PyObject *cancel_change(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    dpm_cancel_change(WORLD);
    Py_RETURN_NONE;
}

static PyObject *agree(job_object *self, PyObject *args)
{
    const char *call, *message = "";
    unsigned long long details;
    int problem = DPM_OK, status;
    double longest = 0;
    if (!PyArg_ParseTuple(args, "sK|d(is)", &call, &details, &longest, &problem, &message))
        return NULL;
    dpm_set_message("%s", message);
    BLOCKING(status, dpm_agree(WORLD, call, details, problem, longest));
    return longest_or_raise(self, status);
}

static PyObject *resize(job_object *self, PyObject *args)
{
    int size, wait;
    if (!PyArg_ParseTuple(args, "ip", &size, &wait))
        return NULL;
    RETURN_BLOCKING(dpm_job_resize(self->job, size, wait));
}

static PyObject *grow(job_object *self, PyObject *args)
{
    const char *hosts;
    int by, wait;
    if (!PyArg_ParseTuple(args, "isp", &by, &hosts, &wait))
        return NULL;
    RETURN_BLOCKING(dpm_job_grow(self->job, by, hosts, wait));
}

static PyObject *refit(job_object *self, PyObject *args)
{
    const char *hosts;
    int size, kind, ticket;
    if (!PyArg_ParseTuple(args, "iiis", &size, &kind, &ticket, &hosts))
        return NULL;
    RETURN_BLOCKING(dpm_job_refit(self->job, size, (dpm_refit)kind, ticket, hosts));
}

static PyObject *shrink(job_object *self, PyObject *args)
{
    int by;
    if (!PyArg_ParseTuple(args, "i", &by))
        return NULL;
    RETURN_BLOCKING(dpm_job_shrink(self->job, by));
}

static PyObject *remove_ranks(job_object *self, PyObject *args)
{
    void *ranks;
    int count;
    if (!PyArg_ParseTuple(args, "O&i", to_data, &ranks, &count))
        return NULL;
    RETURN_BLOCKING(dpm_job_remove(self->job, ranks, count));
}

static PyObject *request_resize(job_object *self, PyObject *args)
{
    int size;
    if (!PyArg_ParseTuple(args, "i", &size) || !is_usable(self))
        return NULL;
    return none_or_raise(dpm_job_request_resize(self->job, size));
}

static PyObject *request_remove(job_object *self, PyObject *args)
{
    int rank;
    if (!PyArg_ParseTuple(args, "i", &rank) || !is_usable(self))
        return NULL;
    return none_or_raise(dpm_job_request_remove(self->job, rank));
}

static PyObject *limit_size(job_object *self, PyObject *args)
{
    int size;
    const char *reason;
    if (!PyArg_ParseTuple(args, "is", &size, &reason) || !is_usable(self))
        return NULL;
    dpm_job_limit_size(self->job, size, reason);
    Py_RETURN_NONE;
}

BLOCKING_METHOD(complete_plan, dpm_complete_plan(WORLD))

/* ---- Forecasts and flags ---- */

static PyObject *take_forecast(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    size_t size;
    const char *data = dpm_job_take_forecast(self->job, &size);
    return data ? PyBytes_FromStringAndSize(data, (Py_ssize_t)size) : Py_NewRef(Py_None);
}

static PyObject *forecast(job_object *self, PyObject *args)
{
    const char *data;
    Py_ssize_t bytes;
    int size;
    if (!PyArg_ParseTuple(args, "iy#", &size, &data, &bytes))
        return NULL;
    RETURN_BLOCKING(dpm_forecast(WORLD, size, data, (size_t)bytes));
}

BLOCKING_METHOD(hold_changes, (dpm_hold_changes(WORLD), DPM_OK))
BLOCKING_METHOD(release_change, dpm_await_growth(WORLD))

static PyObject *raise_flags(job_object *self, PyObject *args)
{
    int flags;
    if (!PyArg_ParseTuple(args, "i", &flags))
        return NULL;
    if (self->job)
        dpm_raise_flags(WORLD, flags);
    Py_RETURN_NONE;
}

/* ---- Stopping. The last three are for the watching thread too. ---- */

static PyObject *settle(job_object *self, PyObject *args)
{
    const char *why;
    if (!PyArg_ParseTuple(args, "s", &why))
        return NULL;
    RETURN_BLOCKING(dpm_settle(WORLD, why));
}

static PyObject *resume(job_object *self, PyObject *args)
{
    int stopped;
    if (!PyArg_ParseTuple(args, "p", &stopped) || !is_usable(self))
        return NULL;
    return PyBool_FromLong(dpm_resume(WORLD, stopped));
}

static PyObject *report_break(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (self->job)
        dpm_report_break(WORLD);
    Py_RETURN_NONE;
}

static PyObject *fail(job_object *self, PyObject *args)
{
    const char *reason;
    if (!PyArg_ParseTuple(args, "s", &reason))
        return NULL;
    RETURN_BLOCKING(dpm_job_fail(self->job, reason));
}

static PyObject *watch(job_object *self, PyObject *Py_UNUSED(unused))
{
    int status;
    WITHOUT_GIL(status, dpm_job_watch(self->job));
    return status == DPM_OK ? Py_NewRef(Py_None) : decode(dpm_error_message());
}

static PyObject *is_left_behind(job_object *self, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(self->job && dpm_is_left_behind(WORLD));
}

static PyObject *give_up_waiting(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (self->job)
        dpm_give_up_waiting(WORLD);
    Py_RETURN_NONE;
}

/* ---- Recovery ---- */

static PyObject *protect(job_object *self, PyObject *Py_UNUSED(unused))
{
    return is_usable(self) ? PyBool_FromLong(dpm_protect(dpm_job_recovery(self->job))) : NULL;
}

BLOCKING_METHOD(note_comms, (dpm_job_note_comms(self->job), DPM_OK))

static PyObject *has_lost(job_object *self, PyObject *Py_UNUSED(unused))
{
    bool lost;
    BLOCKING(lost, dpm_job_has_lost(self->job));
    return PyBool_FromLong(lost);
}

static PyObject *is_making_comm(job_object *self, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(self->job && dpm_job_is_making_comm(self->job));
}

PyMethodDef job_step_methods[] = {
    {"step", FUNCTION(step), METH_FASTCALL, NULL},
    {"open_loop", FUNCTION(open_loop), METH_VARARGS, NULL},
    {"enter_loop", FUNCTION(enter_loop), METH_VARARGS, NULL},
    {"lift_limit", FUNCTION(lift_limit), METH_NOARGS, NULL},
    {"cancel_change", FUNCTION(cancel_change), METH_NOARGS, NULL},
    {"agree", FUNCTION(agree), METH_VARARGS, NULL},
    {"resize", FUNCTION(resize), METH_VARARGS, NULL},
    {"grow", FUNCTION(grow), METH_VARARGS, NULL},
    {"refit", FUNCTION(refit), METH_VARARGS, NULL},
    {"shrink", FUNCTION(shrink), METH_VARARGS, NULL},
    {"remove", FUNCTION(remove_ranks), METH_VARARGS, NULL},
    {"request_resize", FUNCTION(request_resize), METH_VARARGS, NULL},
    {"request_remove", FUNCTION(request_remove), METH_VARARGS, NULL},
    {"limit_size", FUNCTION(limit_size), METH_VARARGS, NULL},
    {"complete_plan", FUNCTION(complete_plan), METH_NOARGS, NULL},
    {"take_forecast", FUNCTION(take_forecast), METH_NOARGS, NULL},
    {"forecast", FUNCTION(forecast), METH_VARARGS, NULL},
    {"hold_changes", FUNCTION(hold_changes), METH_NOARGS, NULL},
    {"release_change", FUNCTION(release_change), METH_NOARGS, NULL},
    {"raise_flags", FUNCTION(raise_flags), METH_VARARGS, NULL},
    {"resume", FUNCTION(resume), METH_VARARGS, NULL},
    {"settle", FUNCTION(settle), METH_VARARGS, NULL},
    {"report_break", FUNCTION(report_break), METH_NOARGS, NULL},
    {"fail", FUNCTION(fail), METH_VARARGS, NULL},
    {"watch", FUNCTION(watch), METH_NOARGS, NULL},
    {"is_left_behind", FUNCTION(is_left_behind), METH_NOARGS, NULL},
    {"give_up_waiting", FUNCTION(give_up_waiting), METH_NOARGS, NULL},
    {"protect", FUNCTION(protect), METH_NOARGS, NULL},
    {"note_comms", FUNCTION(note_comms), METH_NOARGS, NULL},
    {"has_lost", FUNCTION(has_lost), METH_NOARGS, NULL},
    {"is_making_comm", FUNCTION(is_making_comm), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
