/* Pickling a large *flat* container in one pass: a dict, a list or a tuple of numbers, short
 * strings and tuples of those. There is no memo, so equal contents give equal bytes. */
#include "module.h"

#include <endian.h>

enum { LONGEST = 255, WIDEST_TUPLE = 8, BATCH = 1000, USUAL_ITEM_BYTES = 16 };
enum { MOST_ITEM_BYTES = 2 * (WIDEST_TUPLE * (LONGEST + 2) + 2) + 4 }; /* with a batch's ends */

/* These return the end of what they have written, or NULL for a value that is not flat. */

static char *put(char *to, char opcode, const void *data, size_t bytes)
{
    *to = opcode;
    return (char *)memcpy(to + 1, data, bytes) + bytes;
}

static char *put_counted(char *to, char opcode, const void *data, Py_ssize_t bytes)
{
    *to = opcode;
    return bytes > LONGEST ? NULL : put(to + 1, (char)bytes, data, (size_t)bytes);
}

static inline char *put_atom(char *to, PyObject *value, bool may_be_shared)
{
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        uint64_t bits = htole64((uint64_t)number);
        if (overflow)
            return NULL;
        return number == (int32_t)number ? put(to, 'J', &bits, 4)
                                         : put_counted(to, '\x8a', &bits, 8);
    }
    if (PyFloat_CheckExact(value)) {
        uint64_t bits;
        memcpy(&bits, &((PyFloatObject *)value)->ob_fval, 8);
        bits = htobe64(bits);
        return put(to, 'G', &bits, 8);
    }
    if (value == Py_None || PyBool_Check(value))
        return put(to, (char)(value == Py_None ? 'N' : value == Py_True ? '\x88' : '\x89'), "", 0);
    if (!may_be_shared && Py_REFCNT(value) > 1)
        return NULL;
    if (PyBytes_CheckExact(value))
        return put_counted(to, 'C', PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
    if (!PyUnicode_CheckExact(value) || PyUnicode_GET_LENGTH(value) > LONGEST)
        return NULL;
    Py_ssize_t bytes;
    const char *text = PyUnicode_AsUTF8AndSize(value, &bytes);
    if (!text)
        PyErr_Clear(); /* it has a surrogate */
    return text ? put_counted(to, '\x8c', text, bytes) : NULL;
}

/* A key occurs only once, whoever else holds it. */
static inline char *put_item(char *to, PyObject *value, bool is_key, bool may_repeat)
{
    if (!PyTuple_CheckExact(value))
        return put_atom(to, value, is_key || may_repeat);
    if (PyTuple_GET_SIZE(value) > WIDEST_TUPLE || !(is_key || may_repeat || Py_REFCNT(value) == 1))
        return NULL;
    *to++ = '(';
    for (Py_ssize_t i = 0; to && i < PyTuple_GET_SIZE(value); i++)
        to = put_atom(to, PyTuple_GET_ITEM(value, i), may_repeat);
    return to ? put(to, 't', "", 0) : NULL;
}

static char *put_next(char *to, PyObject *holder, Py_ssize_t *at, bool may_repeat)
{
    PyObject *key, *value;
    if (!PyDict_Check(holder)) {
        if (*at >= Py_SIZE(holder))
            return NULL;
        return put_item(to, PySequence_Fast_ITEMS(holder)[(*at)++], false, may_repeat);
    }
    to = PyDict_Next(holder, at, &key, &value) ? put_item(to, key, true, may_repeat) : NULL;
    return to ? put_item(to, value, false, may_repeat) : NULL;
}

static PyObject *pickle_flat(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *holder;
    int may_repeat;
    if (!PyArg_ParseTuple(args, "Op", &holder, &may_repeat))
        return NULL;
    bool is_dict = PyDict_Check(holder), is_tuple = PyTuple_Check(holder);
    if (!(is_dict || is_tuple || PyList_Check(holder)))
        Py_RETURN_NONE;
    Py_ssize_t count = is_dict ? PyDict_GET_SIZE(holder) : Py_SIZE(holder), at = 0, size = 4;
    Py_ssize_t room = count * USUAL_ITEM_BYTES + 2 * (Py_ssize_t)MOST_ITEM_BYTES;
    PyObject *pickled = PyBytes_FromStringAndSize(NULL, room);
    if (!pickled)
        return NULL;
    const char *opening = is_dict ? "\x80\x04}(" : is_tuple ? "\x80\x04((" : "\x80\x04](";
    char closing = (char)(is_dict ? 'u' : is_tuple ? 't' : 'e');
    size -= is_tuple;
    memcpy(PyBytes_AS_STRING(pickled), opening, (size_t)size);
    for (Py_ssize_t i = 1; i <= count; i++) {
        if (room - size < MOST_ITEM_BYTES) {
            room += room / 2;
            if (_PyBytes_Resize(&pickled, room) < 0)
                return NULL;
        }
        char *start = PyBytes_AS_STRING(pickled);
        char *end = put_next(start + size, holder, &at, may_repeat);
        if (!end) {
            Py_DECREF(pickled);
            Py_RETURN_NONE;
        }
        size = (i % BATCH || is_tuple ? end : put(end, closing, "(", 1)) - start;
    }
    put(PyBytes_AS_STRING(pickled) + size, closing, ".", 1);
    return _PyBytes_Resize(&pickled, size + 2) < 0 ? NULL : pickled;
}

static PyObject *dict_version(PyObject *Py_UNUSED(module), PyObject *value)
{
#if PY_VERSION_HEX < 0x030C0000
    if (PyDict_Check(value))
        return PyLong_FromUnsignedLongLong(((PyDictObject *)value)->ma_version_tag);
#endif
    (void)value;
    Py_RETURN_NONE;
}

static PyObject *call_unless_atom(PyObject *Py_UNUSED(module), PyObject *const *args,
                                  Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "it takes a function and a value");
    return is_atom(args[1]) ? Py_NewRef(Py_None) : PyObject_CallOneArg(args[0], args[1]);
}

PyMethodDef flat_functions[] = {
    {"pickle_flat", pickle_flat, METH_VARARGS, NULL},
    {"dict_version", dict_version, METH_O, NULL},
    {"call_unless_atom", (PyCFunction)(void (*)(void))call_unless_atom, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
