#include "stores.h"

int to_bytes(PyObject *object, void *result)
{
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(object, &data, &size) < 0)
        return 0;
    *(dpm_bytes *)result = (dpm_bytes){data, (size_t)size};
    return 1;
}

PyObject *take_bytes_object(dpm_bytes bytes)
{
    PyObject *made = bytes.data ? PyBytes_FromStringAndSize(bytes.data, (Py_ssize_t)bytes.size)
                                : Py_NewRef(Py_None);
    free(bytes.data);
    return made;
}

/* Takes over the reference, which may be NULL. */
static PyObject *hold(python_store *own, PyObject *object)
{
    bool is_held = object && PyList_Append(own->held, object) == 0;
    Py_XDECREF(object);
    return is_held ? object : NULL;
}

/* ---- From Python ---- */

static bool read_data(PyObject *data, PyObject *detail, dpm_datum *datum)
{
    dpm_form form = datum->spec->form;
    dpm_part part;
    dpm_bytes bytes;
    datum->owner = data;
    if (form == DPM_ARRAY) {
        if (!to_part(detail, data, &part))
            return false;
        datum->split = part.split;
        datum->strides = part.strides;
        datum->data = part.data;
        return true;
    }
    if (PyBytes_Check(data) ? !to_bytes(data, &bytes) : !to_data(data, &bytes.data))
        return false;
    datum->data = bytes.data;
    if (form == DPM_ROWS) {
        datum->count = (size_t)PyObject_Length(data);
        datum->stays = detail == Py_True;
        return datum->stays || to_data(detail, (void *)&datum->weights);
    }
    datum->count = form == DPM_VALUE ? 1 : (size_t)PyObject_Length(data);
    datum->digest = PyLong_AsUnsignedLongLong(detail);
    datum->objects.stop = form == DPM_SHARE ? (int64_t)datum->digest : 0;
    return !PyErr_Occurred();
}

bool open_full_store(python_store *own, PyObject *data, int rank)
{
    *own = (python_store){.store.rank = rank, .held = PyList_New(0)};
    PyObject *last_spec = NULL, *spec, *name, *content, *detail;
    const dpm_spec *parsed = NULL;
    Py_ssize_t count = own->held ? PyList_Size(data) : -1;
    for (Py_ssize_t i = 0; i < count; i++) {
        int form, status = DPM_OK;
        dpm_bytes text;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(data, i), "iSUOO", &form, &spec, &name, &content,
                              &detail))
            return false;
        if (spec != last_spec && to_bytes(spec, &text))
            status = dpm_make_spec(&own->store, (dpm_form)form, text, &parsed);
        last_spec = spec;
        if (status != DPM_OK || !parsed)
            return raise_status(status);
        dpm_datum datum = {.spec = parsed};
        name = hold(own, PyUnicode_AsEncodedString(name, "utf-8", "surrogatepass"));
        if (!name || !to_bytes(name, &datum.name) || !read_data(content, detail, &datum))
            return false;
        status = dpm_add_datum(&own->store, &datum);
        if (status != DPM_OK)
            return raise_status(status);
    }
    return count >= 0;
}

/* ---- To Python ---- */

static PyObject *name_of(const dpm_datum *datum)
{
    return PyUnicode_DecodeUTF8(datum->name.data, (Py_ssize_t)datum->name.size, "surrogatepass");
}

static PyObject *find_dtype(const dpm_spec *spec)
{
    PyObject *module = PyImport_ImportModule("dpm._data.datum");
    PyObject *dtype = module ? PyObject_CallMethod(module, "dtype_of", "y#", spec->text.data,
                                                   (Py_ssize_t)spec->text.size)
                             : NULL;
    Py_XDECREF(module);
    return dtype;
}

static PyObject *find_room(const python_store *own, const dpm_datum *datum, size_t bytes)
{
    if (datum->spec->form != DPM_ARRAY || own->room == Py_None || !PyDict_Size(own->room))
        return NULL;
    PyObject *name = name_of(datum), *piece = name ? PyDict_GetItem(own->room, name) : NULL;
    Py_XDECREF(name);
    return piece && (size_t)PyArray_NBYTES((PyArrayObject *)piece) >= bytes ? piece : NULL;
}

static PyObject *make_data(const python_store *own, const dpm_datum *datum, PyObject *dtype)
{
    int64_t lengths[DPM_MOST_AXES + 1];
    npy_intp shape[DPM_MOST_AXES + 1];
    int count = dpm_local_shape(&own->store, datum, lengths);
    size_t bytes = datum->spec->item_bytes;
    bool is_empty = false;
    for (int axis = 0; axis < count; axis++) {
        bytes *= (size_t)(shape[axis] = lengths[axis]);
        is_empty |= datum->split && lengths[axis] == 2 * (int64_t)datum->spec->axes[axis].halo;
    }
    if (dtype == Py_None)
        return PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    PyArray_Descr *type = (PyArray_Descr *)Py_NewRef(dtype);
    if (is_empty)
        return PyArray_Zeros(count, shape, type, 0);
    PyObject *piece = find_room(own, datum, bytes);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, type, count, shape, NULL,
                                           piece ? PyArray_DATA((PyArrayObject *)piece) : NULL,
                                           piece ? NPY_ARRAY_CARRAY : 0, NULL);
    if (array && piece && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(piece)) < 0)
        Py_CLEAR(array);
    return array;
}

static void allocate(dpm_store *store)
{
    python_store *own = store->context;
    PyGILState_STATE gil = PyGILState_Ensure();
    const dpm_spec *last = NULL;
    PyObject *dtype = NULL, *data;
    for (dpm_datum *datum = store->data; datum < store->data + store->count; datum++) {
        if (datum->owner)
            continue;
        if (datum->spec != last)
            dtype = hold(own, find_dtype(last = datum->spec));
        data = dtype ? hold(own, make_data(own, datum, dtype)) : NULL;
        if (data) {
            datum->owner = data;
            datum->data =
                dtype == Py_None ? PyBytes_AS_STRING(data) : PyArray_DATA((PyArrayObject *)data);
        } else if (own->type || PyErr_ExceptionMatches(PyExc_MemoryError)) {
            PyErr_Clear(); /* the core reports it, on every rank */
        } else {
            PyErr_Fetch(&own->type, &own->error, &own->traceback);
        }
    }
    PyGILState_Release(gil);
}

bool open_empty_store(python_store *own, PyObject *room)
{
    *own = (python_store){{.allocate = allocate, .context = own}, PyList_New(0), .room = room};
    return own->held && import_numpy();
}

void close_store(python_store *own)
{
    dpm_clear_store(&own->store);
    Py_CLEAR(own->held);
}

static PyObject *list_data(python_store *own)
{
    PyObject *list = PyList_New(0), *spec = NULL, *boxes = NULL;
    for (size_t i = 0; list && own->store.rank >= 0 && i < own->store.count; i++) {
        const dpm_datum *datum = &own->store.data[i];
        const dpm_split *split = datum->split;
        if (!i || datum->spec != datum[-1].spec)
            spec = hold(own, PyBytes_FromStringAndSize(datum->spec->text.data,
                                                       (Py_ssize_t)datum->spec->text.size));
        if (split && (!i || split != datum[-1].split)) {
            dpm_bytes all = dpm_list_boxes(split);
            boxes = hold(own, PyBytes_FromStringAndSize(all.data, (Py_ssize_t)all.size));
        }
        PyObject *detail = split ? Py_XNewRef(boxes)
                                 : Py_BuildValue("LL", (long long)datum->objects.start,
                                                 (long long)datum->objects.stop);
        append(&list, Py_BuildValue("iONON", (int)datum->spec->form, spec, name_of(datum),
                                    datum->owner ? (PyObject *)datum->owner : Py_None, detail));
    }
    return list;
}

PyObject *finish_store(python_store *own, int status)
{
    PyObject *list = NULL;
    if (own->type)
        PyErr_Restore(own->type, own->error, own->traceback);
    else if (!PyErr_Occurred())
        list = status == DPM_OK ? list_data(own) : raise_status(status);
    /* After a death, MPI may yet write there. */
    if (status == DPM_ERR_LOST || status == DPM_ERR_MPI)
        Py_XINCREF(own->held);
    close_store(own);
    return list;
}
