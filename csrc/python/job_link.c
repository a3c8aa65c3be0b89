/* The methods of dpm._core.Job that report to a supervisor, and that hand the job over. */
#include "job_type.h"
#include "stores.h"

#define REPORTER dpm_job_reporter(self->job)

static PyObject *start_reports(job_object *self, PyObject *args)
{
    dpm_link *link;
    double seconds;
    if (!PyArg_ParseTuple(args, "O&d", to_link, &link, &seconds) || !is_usable(self))
        return NULL;
    dpm_start_reports(REPORTER, link, seconds);
    Py_XSETREF(self->link, Py_NewRef(PyTuple_GET_ITEM(args, 0)));
    Py_RETURN_NONE;
}

static PyObject *set_occasion(job_object *self, PyObject *args)
{
    int occasion;
    if (!PyArg_ParseTuple(args, "i", &occasion) || !is_usable(self))
        return NULL;
    dpm_set_occasion(REPORTER, occasion);
    Py_RETURN_NONE;
}

BLOCKING_METHOD(report_entry, dpm_report_entry(REPORTER))
BLOCKING_METHOD(relay, dpm_relay(REPORTER))

static PyObject *report_view(job_object *self, PyObject *args)
{
    const char *facts;
    if (!PyArg_ParseTuple(args, "s", &facts))
        return NULL;
    RETURN_BLOCKING(dpm_report_view(REPORTER, facts));
}

static PyObject *report_position(job_object *self, PyObject *args)
{
    const char *facts;
    if (!PyArg_ParseTuple(args, "s", &facts))
        return NULL;
    RETURN_BLOCKING(dpm_report_position(REPORTER, facts));
}

static PyObject *report_decline(job_object *self, PyObject *args)
{
    const char *reason;
    int actions;
    if (!PyArg_ParseTuple(args, "is", &actions, &reason))
        return NULL;
    RETURN_BLOCKING(dpm_report_decline(REPORTER, actions, reason));
}

/* ---- Handovers ---- */

static PyObject *give(job_object *self, PyObject *args)
{
    PyObject *data;
    const char *trouble;
    dpm_gift gift;
    int status = DPM_OK;
    if (!PyArg_ParseTuple(args, "O&ssdOO&", to_link, &gift.link, &trouble, &gift.key,
                          &gift.patience_seconds, &data, to_bytes, &gift.rest) ||
        !is_usable(self))
        return NULL;
    python_store store;
    bool is_open = open_full_store(&store, data, dpm_job_rank(self->job));
    dpm_set_message("%s", trouble);
    if (is_open)
        UNLOCKED(status, dpm_give_job(WORLD, &store.store, &gift));
    close_store(&store);
    if (!is_open)
        return NULL;
    return status == DPM_ERR_IO ? decode(dpm_error_message()) : none_or_raise(status);
}

static PyObject *keep(job_object *self, PyObject *args)
{
    dpm_link *link;
    const char *reason;
    if (!PyArg_ParseTuple(args, "O&s", to_link, &link, &reason))
        return NULL;
    RETURN_BLOCKING(dpm_keep_job(WORLD, link, reason));
}

static PyObject *await_parcel(job_object *self, PyObject *args)
{
    dpm_link *link;
    dpm_bytes parcel = {0}, offer, rest;
    int status;
    if (!PyArg_ParseTuple(args, "O&", to_link, &link))
        return NULL;
    BLOCKING(status, dpm_await_job(WORLD, link, &parcel, &offer, &rest));
    PyObject *both = status == DPM_OK ? Py_BuildValue("y#y#", offer.data, (Py_ssize_t)offer.size,
                                                      rest.data, (Py_ssize_t)rest.size)
                                      : raise_status(status);
    free(parcel.data);
    return both;
}

static PyObject *fetch_store(job_object *self, PyObject *args)
{
    dpm_bytes offer;
    const char *key;
    PyObject *room;
    uint64_t bytes = 0;
    int status = DPM_OK;
    if (!PyArg_ParseTuple(args, "O&sO", to_bytes, &offer, &key, &room) || !is_usable(self))
        return NULL;
    python_store store;
    if (open_empty_store(&store, room))
        UNLOCKED(status, dpm_fetch_store(WORLD, offer, key, &store.store, &bytes));
    return Py_BuildValue("NK", finish_store(&store, status), (unsigned long long)bytes);
}

PyMethodDef job_link_methods[] = {
    {"start_reports", FUNCTION(start_reports), METH_VARARGS, NULL},
    {"set_occasion", FUNCTION(set_occasion), METH_VARARGS, NULL},
    {"report_entry", FUNCTION(report_entry), METH_NOARGS, NULL},
    {"report_view", FUNCTION(report_view), METH_VARARGS, NULL},
    {"report_position", FUNCTION(report_position), METH_VARARGS, NULL},
    {"report_decline", FUNCTION(report_decline), METH_VARARGS, NULL},
    {"relay", FUNCTION(relay), METH_NOARGS, NULL},
    {"give", FUNCTION(give), METH_VARARGS, NULL},
    {"keep", FUNCTION(keep), METH_VARARGS, NULL},
    {"await_parcel", FUNCTION(await_parcel), METH_VARARGS, NULL},
    {"fetch_store", FUNCTION(fetch_store), METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
