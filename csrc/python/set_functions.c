/* Giving a copy of a set the order of its original.
 *
 * That order is the one of its hash table, which depends on the set's history. Members that share
 * out `list(names)` must agree on it. A *layout* is the hash in each slot of the table. */
#include "module.h"

enum { EMPTY, REMOVED, FILLED };

typedef struct {
    Py_hash_t hash;
    int64_t state;
} slot;

static PyObject *set_layout(PyObject *Py_UNUSED(module), PyObject *value)
{
    if (!PyAnySet_Check(value))
        return PyErr_Format(PyExc_TypeError, "expected a set");
    PySetObject *set = (PySetObject *)value;
    PyObject *layout = PyBytes_FromStringAndSize(NULL, (set->mask + 1) * (Py_ssize_t)sizeof(slot));
    for (Py_ssize_t i = 0; layout && i <= set->mask; i++) {
        setentry entry = set->table[i];
        slot it = {entry.hash, !entry.key ? EMPTY : entry.hash == -1 ? REMOVED : FILLED};
        memcpy(PyBytes_AS_STRING(layout) + (size_t)i * sizeof it, &it, sizeof it);
    }
    return layout;
}

/* Python marks a slot whose key was removed with an object that it does not offer. */
static PyObject *find_removal_mark(void)
{
    PyObject *set = PySet_New(NULL), *mark = NULL;
    if (set && PySet_Add(set, Py_None) == 0 && PySet_Discard(set, Py_None) == 1)
        for (size_t i = 0; i < PySet_MINSIZE && !mark; i++)
            mark = ((PySetObject *)set)->smalltable[i].key;
    Py_XDECREF(set);
    return mark;
}

/* Return whether each key had the hash of its slot, as it has if the hash seeds are the same. */
static bool fill_table(setentry *table, const char *layout, size_t size, PyObject *keys,
                       Py_ssize_t *fill)
{
    PyObject *mark = find_removal_mark();
    Py_ssize_t used = 0;
    for (size_t i = 0; mark && i < size; i++) {
        slot it;
        memcpy(&it, layout + i * sizeof it, sizeof it);
        PyObject *key = it.state == REMOVED ? mark : NULL;
        if (it.state == FILLED) {
            key = used < PyList_GET_SIZE(keys) ? PyList_GET_ITEM(keys, used++) : NULL;
            if (!key || PyObject_Hash(key) != it.hash)
                return false;
        }
        table[i] = (setentry){key, it.hash};
        *fill += key != NULL;
    }
    return mark && used == PyList_GET_SIZE(keys) && *fill < (Py_ssize_t)size;
}

/* The keys must be the set's own objects, in the layout's order. */
static PyObject *lay_out_set(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *value, *keys;
    const char *layout;
    Py_ssize_t bytes, fill = 0;
    if (!PyArg_ParseTuple(args, "OO!y#", &value, &PyList_Type, &keys, &layout, &bytes))
        return NULL;
    size_t size = (size_t)bytes / sizeof(slot);
    if (!PyAnySet_Check(value) || size < PySet_MINSIZE || (size & (size - 1)))
        return PyErr_Format(PyExc_ValueError, "expected a set and a layout");
    PySetObject *set = (PySetObject *)value;
    setentry *table = PyMem_Calloc(size, sizeof *table);
    if (!table)
        return PyErr_NoMemory();
    if (fill_table(table, layout, size, keys, &fill) && set->used == PyList_GET_SIZE(keys)) {
        setentry *old = set->table;
        set->table = table;
        set->mask = (Py_ssize_t)size - 1;
        set->fill = fill;
        table = old == set->smalltable ? NULL : old;
    }
    PyMem_Free(table);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef set_functions[] = {
    {"set_layout", set_layout, METH_O, NULL},
    {"lay_out_set", lay_out_set, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
