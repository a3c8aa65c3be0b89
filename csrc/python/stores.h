/* Stores as Python has them: lists of tuples, which dpm/_data/datum.py describes. */
#ifndef DPM_STORES_H
#define DPM_STORES_H

#include "module.h"

typedef struct {
    dpm_store store;
    PyObject *held; /* a list of the objects that it points into */
    /* For one that is being filled. */
    PyObject *room;                     /* by name, touched memory for arrays; or None */
    PyObject *type, *error, *traceback; /* what an allocation has raised */
} python_store;

/* Both raise if they return false, and need close_store even then. */
bool open_full_store(python_store *own, PyObject *data, int rank);
bool open_empty_store(python_store *own, PyObject *room);
void close_store(python_store *own);
/* Close a store that a call has filled, and return its list or raise. */
PyObject *finish_store(python_store *own, int status);

/* The bytes of a bytes object, and a copy of some bytes, or None for NULL, which it frees. */
int to_bytes(PyObject *object, void *bytes);
PyObject *take_bytes_object(dpm_bytes bytes);

#endif
