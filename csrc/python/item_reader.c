#include "items.h"

enum { LONGEST_KEPT_KEY = 32 };

static PyObject *read_value(item_reader *r, int depth);

static PyObject *raise_damage(void)
{
    PyErr_SetString(PyExc_ValueError, "a task's arguments or results have arrived damaged");
    return NULL;
}

static const char *take(item_reader *r, Py_ssize_t bytes)
{
    if (bytes < 0 || bytes > r->end - r->next) {
        raise_damage();
        return NULL;
    }
    r->next += bytes;
    return r->next - bytes;
}

static bool get(item_reader *r, void *target, size_t bytes)
{
    const char *source = take(r, (Py_ssize_t)bytes);
    if (source)
        memcpy(target, source, bytes);
    return source != NULL;
}

/* The keys of one item are mostly those of the next. */
static PyObject *read_key(item_reader *r, int depth)
{
    Py_ssize_t size = 0;
    const char *text = r->next + 1 + sizeof size;
    if (r->end - r->next > 1 + (Py_ssize_t)sizeof size && *r->next == ITEM_TEXT)
        memcpy(&size, r->next + 1, sizeof size);
    if (size <= 0 || size > LONGEST_KEPT_KEY || size > r->end - text)
        return read_value(r, depth);
    size_t mixed =
        (size_t)size + (size_t)7 * (uint8_t)text[0] + (size_t)3 * (uint8_t)text[size - 1];
    PyObject **kept = &r->keys[mixed % KEPT_KEYS];
    if (*kept && PyUnicode_IS_ASCII(*kept) && PyUnicode_GET_LENGTH(*kept) == size &&
        memcmp(PyUnicode_DATA(*kept), text, (size_t)size) == 0) {
        r->next = text + size;
    } else {
        Py_XSETREF(*kept, read_value(r, depth));
        if (*kept)
            PyUnicode_InternInPlace(kept);
    }
    return Py_XNewRef(*kept);
}

/* Takes over the dict. */
static PyObject *fill_dict(item_reader *r, PyObject *dict, Py_ssize_t count, int depth)
{
    while (dict && count--) {
        PyObject *key = read_key(r, depth + 1), *value = key ? read_value(r, depth + 1) : NULL;
        if (!value || PyDict_SetItem(dict, key, value) < 0)
            Py_CLEAR(dict);
        Py_XDECREF(key);
        Py_XDECREF(value);
    }
    return dict;
}

static PyObject *read_sequence(item_reader *r, bool is_list, Py_ssize_t count, int depth)
{
    PyObject *sequence = is_list ? PyList_New(count) : PyTuple_New(count);
    for (Py_ssize_t i = 0; sequence && i < count; i++) {
        PyObject *part = read_value(r, depth + 1);
        PySequence_Fast_ITEMS(sequence)[i] = part;
        if (!part)
            Py_CLEAR(sequence);
    }
    return sequence;
}

static PyObject *read_instance(item_reader *r, Py_ssize_t index, int depth)
{
    PyObject *kind = PyList_GetItem(r->classes, index), *none = PyTuple_New(0), *made = NULL;
    Py_ssize_t count;
    if (kind && take(r, 1) && get(r, &count, sizeof count))
        made = PyType_Check(kind) ? PyBaseObject_Type.tp_new((PyTypeObject *)kind, none, NULL)
                                  : raise_damage();
    PyObject *dict = made ? fill_dict(r, PyObject_GenericGetDict(made, NULL), count, depth) : NULL;
    if (!dict)
        Py_CLEAR(made);
    Py_XDECREF(dict);
    Py_XDECREF(none);
    return made;
}

static PyObject *read_scalar(item_reader *r)
{
    int type;
    if (!get(r, &type, sizeof type))
        return NULL;
    if (!PyTypeNum_ISNUMBER(type))
        return raise_damage();
    PyArray_Descr *dtype = PyArray_DescrFromType(type);
    npy_clongdouble number;
    bool is_read = get(r, &number, (size_t)PyDataType_ELSIZE(dtype));
    PyObject *scalar = is_read ? PyArray_Scalar(&number, dtype, NULL) : NULL;
    Py_DECREF(dtype);
    return scalar;
}

static PyObject *read_array(item_reader *r)
{
    int form[2];
    npy_intp shape[NPY_MAXDIMS];
    if (!get(r, form, sizeof form))
        return NULL;
    if (!PyTypeNum_ISNUMBER(form[0]) || form[1] < 0 || form[1] > NPY_MAXDIMS)
        return raise_damage();
    bool has_shape = get(r, shape, (size_t)form[1] * sizeof *shape);
    PyArrayObject *array =
        has_shape ? (PyArrayObject *)PyArray_SimpleNew(form[1], shape, form[0]) : NULL;
    if (array && !get(r, PyArray_DATA(array), (size_t)PyArray_NBYTES(array)))
        Py_CLEAR(array);
    return (PyObject *)array;
}

static PyObject *read_counted(item_reader *r, item_tag tag, int depth)
{
    Py_ssize_t count;
    if (!get(r, &count, sizeof count))
        return NULL;
    if (tag == ITEM_INSTANCE)
        return read_instance(r, count, depth);
    if (count < 0 || count > r->end - r->next || depth > DEEPEST_ITEM)
        return raise_damage();
    switch (tag) {
    case ITEM_TEXT:
        return PyUnicode_DecodeUTF8(take(r, count), count, NULL);
    case ITEM_BYTES:
        return PyBytes_FromStringAndSize(take(r, count), count);
    case ITEM_TUPLE:
    case ITEM_LIST:
        return read_sequence(r, tag == ITEM_LIST, count, depth);
    case ITEM_DICT:
        return fill_dict(r, PyDict_New(), count, depth);
    case ITEM_SEALED:
        return PyObject_CallFunction(r->unseal, "y#", take(r, count), count);
    default:
        return raise_damage();
    }
}

static PyObject *read_value(item_reader *r, int depth)
{
    union {
        char truth;
        int32_t narrow;
        int64_t wide;
        double real;
        Py_complex pair;
    } it;
    const char *tag = take(r, 1);
    if (!tag)
        return NULL;
    switch (*tag) {
    case ITEM_NONE:
        return take(r, 1) ? Py_NewRef(Py_None) : NULL;
    case ITEM_BOOL:
        return get(r, &it, sizeof it.truth) ? PyBool_FromLong(it.truth) : NULL;
    case ITEM_INT32:
        return get(r, &it, sizeof it.narrow) ? PyLong_FromLong(it.narrow) : NULL;
    case ITEM_INT64:
        return get(r, &it, sizeof it.wide) ? PyLong_FromLongLong(it.wide) : NULL;
    case ITEM_FLOAT:
        return get(r, &it, sizeof it.real) ? PyFloat_FromDouble(it.real) : NULL;
    case ITEM_COMPLEX:
        return get(r, &it, sizeof it.pair) ? PyComplex_FromCComplex(it.pair) : NULL;
    case ITEM_SCALAR:
        return read_scalar(r);
    case ITEM_ARRAY:
        return read_array(r);
    default:
        return read_counted(r, (item_tag)*tag, depth);
    }
}

PyObject *read_item(item_reader *reader)
{
    return read_value(reader, 0);
}

void close_reader(item_reader *reader)
{
    for (size_t i = 0; i < KEPT_KEYS; i++)
        Py_CLEAR(reader->keys[i]);
}
