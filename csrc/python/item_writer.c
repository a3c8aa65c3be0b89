#include "items.h"

/* Each of these returns false, with or without an error, if the item must be sealed. */
static bool write_value(item_writer *w, PyObject *value, int depth);

static bool put(item_writer *w, item_tag tag, const void *data, size_t bytes)
{
    char *place = extend(&w->bytes, 1 + bytes);
    if (place) {
        place[0] = (char)tag;
        memcpy(place + 1, data, bytes);
    }
    return place != NULL;
}

static bool put_count(item_writer *w, item_tag tag, Py_ssize_t count)
{
    return w->bytes.size + (size_t)count < w->limit && put(w, tag, &count, sizeof count);
}

static bool put_bytes(item_writer *w, item_tag tag, const void *data, Py_ssize_t bytes)
{
    return data && put_count(w, tag, bytes) && add_bytes(&w->bytes, data, (size_t)bytes);
}

/* Only a pickle can say that two places hold one object. */
static bool is_unshared(item_writer *w, PyObject *value)
{
    if (Py_REFCNT(value) == 1)
        return true;
    for (size_t i = 0; i < w->sharable_count; i++)
        if (w->sharable[i] == value)
            return false;
    if (w->sharable_count == MOST_SHARABLE)
        return false;
    w->sharable[w->sharable_count++] = value;
    if (!w->known || !PyDict_GET_SIZE(w->known))
        return true;
    PyObject *key = PyLong_FromVoidPtr(value);
    bool is_unknown = key && PyDict_Contains(w->known, key) == 0;
    Py_XDECREF(key);
    return is_unknown;
}

static bool write_sequence(item_writer *w, item_tag tag, PyObject *value, int depth)
{
    Py_ssize_t count = PySequence_Fast_GET_SIZE(value);
    bool is_written = put_count(w, tag, count);
    for (Py_ssize_t i = 0; is_written && i < count; i++)
        is_written = write_value(w, PySequence_Fast_GET_ITEM(value, i), depth + 1);
    return is_written;
}

static bool write_dict(item_writer *w, PyObject *dict, int depth)
{
    Py_ssize_t position = 0;
    bool is_written = put_count(w, ITEM_DICT, PyDict_GET_SIZE(dict));
    for (PyObject *key, *value; is_written && PyDict_Next(dict, &position, &key, &value);)
        is_written = write_value(w, key, depth + 1) && write_value(w, value, depth + 1);
    return is_written;
}

/* A class that is new to the writer ends this attempt, since asking about it runs Python. */
static bool write_instance(item_writer *w, PyObject *value, int depth)
{
    PyObject *kind = (PyObject *)Py_TYPE(value);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(w->classes); i++) {
        if (PyList_GET_ITEM(w->classes, i) == kind) {
            PyObject *dict = PyObject_GenericGetDict(value, NULL);
            bool is_written = dict && (Py_REFCNT(dict) == 2 || is_unshared(w, dict)) &&
                              put_count(w, ITEM_INSTANCE, i) && write_dict(w, dict, depth);
            Py_XDECREF(dict);
            return is_written;
        }
    }
    w->stranger = Py_NewRef(kind);
    return false;
}

static bool is_number(const PyArray_Descr *dtype)
{
    if (!PyTypeNum_ISNUMBER(dtype->type_num))
        return false;
    PyArray_Descr *usual = PyArray_DescrFromType(dtype->type_num);
    Py_DECREF(usual);
    return usual == dtype;
}

static bool write_scalar(item_writer *w, PyObject *value)
{
    PyArray_Descr *dtype = PyArray_DescrFromScalar(value);
    bool is_written = dtype && is_number(dtype) && dtype->typeobj == Py_TYPE(value);
    if (is_written) {
        npy_clongdouble number = {0};
        PyArray_ScalarAsCtype(value, &number);
        is_written = put(w, ITEM_SCALAR, &dtype->type_num, sizeof dtype->type_num) &&
                     add_bytes(&w->bytes, &number, (size_t)PyDataType_ELSIZE(dtype));
    }
    Py_XDECREF(dtype);
    return is_written;
}

static bool write_array(item_writer *w, PyArrayObject *array)
{
    int form[] = {PyArray_TYPE(array), PyArray_NDIM(array)};
    size_t bytes = (size_t)PyArray_NBYTES(array);
    PyObject *base = PyArray_BASE(array);
    if (base && !(PyArray_CheckExact(base) && !PyArray_BASE((PyArrayObject *)base)))
        return false; /* it may be a file's map */
    return is_number(PyArray_DESCR(array)) && PyArray_IS_C_CONTIGUOUS(array) &&
           w->bytes.size + bytes < w->limit && put(w, ITEM_ARRAY, form, sizeof form) &&
           add_bytes(&w->bytes, PyArray_DIMS(array), (size_t)form[1] * sizeof(npy_intp)) &&
           add_bytes(&w->bytes, PyArray_DATA(array), bytes);
}

static bool write_integer(item_writer *w, PyObject *value)
{
    int overflow;
    int64_t wide = PyLong_AsLongLongAndOverflow(value, &overflow);
    int32_t narrow = (int32_t)wide;
    return !overflow && (narrow == wide ? put(w, ITEM_INT32, &narrow, sizeof narrow)
                                        : put(w, ITEM_INT64, &wide, sizeof wide));
}

static bool write_value(item_writer *w, PyObject *value, int depth)
{
    Py_ssize_t size = 0;
    if (PyLong_CheckExact(value))
        return write_integer(w, value);
    if (PyFloat_CheckExact(value))
        return put(w, ITEM_FLOAT, &(double){PyFloat_AS_DOUBLE(value)}, sizeof(double));
    if (PyUnicode_CheckExact(value)) {
        const char *text = PyUnicode_GET_LENGTH(value) < DPM_LARGE_BYTES
                               ? PyUnicode_AsUTF8AndSize(value, &size)
                               : NULL;
        return put_bytes(w, ITEM_TEXT, text, size);
    }
    if (value == Py_None || PyBool_Check(value))
        return put(w, value == Py_None ? ITEM_NONE : ITEM_BOOL, &(bool){value == Py_True}, 1);
    if (PyBytes_CheckExact(value))
        return put_bytes(w, ITEM_BYTES, PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
    if (PyComplex_CheckExact(value))
        return put(w, ITEM_COMPLEX, &((PyComplexObject *)value)->cval, sizeof(Py_complex));
    if (depth >= DEEPEST_ITEM)
        return false;
    if (PyTuple_CheckExact(value))
        return write_sequence(w, ITEM_TUPLE, value, depth);
    if (PyList_CheckExact(value))
        return is_unshared(w, value) && write_sequence(w, ITEM_LIST, value, depth);
    if (PyDict_CheckExact(value))
        return is_unshared(w, value) && write_dict(w, value, depth);
    if (PyArray_CheckExact(value))
        return is_unshared(w, value) && write_array(w, (PyArrayObject *)value);
    if (PyArray_IsScalar(value, Generic))
        return write_scalar(w, value);
    return is_unshared(w, value) && write_instance(w, value, depth);
}

/* Return whether the class that stopped the last attempt has been added. */
static bool admit_stranger(item_writer *w)
{
    PyObject *kind = w->stranger, *verdict = kind ? PyObject_CallOneArg(w->is_plain, kind) : NULL;
    bool is_added = verdict == Py_True && PyList_Append(w->classes, kind) == 0;
    w->stranger = NULL;
    Py_XDECREF(verdict);
    Py_XDECREF(kind);
    return is_added;
}

bool write_item(item_writer *w, PyObject *item)
{
    size_t start = w->bytes.size;
    w->limit = start + DPM_LARGE_BYTES;
    if ((PyLong_CheckExact(item) || PyFloat_CheckExact(item)) && write_value(w, item, 0))
        return true;
    do {
        w->sharable_count = 0;
        int collects = PyGC_Disable(); /* or a finalizer could change what is being read */
        bool is_written = write_value(w, item, 0);
        if (collects)
            PyGC_Enable();
        if (is_written)
            return true;
        PyErr_Clear();
        w->bytes.size = start;
    } while (admit_stranger(w));
    PyObject *sealed = PyErr_Occurred() ? NULL : PyObject_CallOneArg(w->seal, item);
    char *data;
    Py_ssize_t size;
    w->limit = SIZE_MAX;
    bool is_sealed = sealed && PyBytes_AsStringAndSize(sealed, &data, &size) == 0 &&
                     put_bytes(w, ITEM_SEALED, data, size);
    Py_XDECREF(sealed);
    if (!is_sealed)
        w->bytes.size = start;
    return is_sealed;
}
