/* The module's functions that concern MPI's settings and dpm's workarounds. */
#include "module.h"

#include <dlfcn.h>

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    dpm_configure();
    Py_RETURN_NONE;
}

static PyObject *interpose(PyObject *Py_UNUSED(module), PyObject *path)
{
    void (*start)(void (*)(void), void (*)(void), const char *) = NULL;
    const char *file = PyBytes_AsString(path);
    void *library = file ? dlopen(file, RTLD_NOW | RTLD_GLOBAL) : NULL;
    if (!library)
        return file ? PyErr_Format(PyExc_ImportError, "%s", dlerror()) : NULL;
    *(void **)&start = dlsym(library, "dpm_interpose");
    start(dpm_show_defaults, dpm_hide_settings, dpm_mpi_path());
    Py_RETURN_NONE;
}

static PyObject *show_settings(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    dpm_show_defaults();
    Py_RETURN_NONE;
}

static PyObject *hide_settings(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    dpm_hide_settings();
    Py_RETURN_NONE;
}

static PyObject *site_setting(PyObject *Py_UNUSED(module), PyObject *name)
{
    const char *parameter = PyUnicode_AsUTF8(name);
    char value[DPM_SETTING_BYTES];
    return parameter ? decode(dpm_mpi_setting_value(parameter, value)) : NULL;
}

static void set_item(const char *name, const char *value, void *dict)
{
    PyObject *text = PyErr_Occurred() ? NULL : decode(value);
    if (text)
        PyDict_SetItemString(dict, name, text);
    Py_XDECREF(text);
}

static PyObject *collect(void (*choose)(bool, dpm_setter *, void *), PyObject *condition)
{
    PyObject *choices = PyDict_New();
    if (choices)
        choose(condition == Py_True, set_item, choices);
    if (PyErr_Occurred())
        Py_CLEAR(choices);
    return choices;
}

static PyObject *launcher_settings(PyObject *Py_UNUSED(module), PyObject *on_one_host)
{
    return collect(dpm_choose_for_launcher, on_one_host);
}

static PyObject *placement_options(PyObject *Py_UNUSED(module), PyObject *lists_hosts)
{
    return collect(dpm_choose_placement, lists_hosts);
}

static PyObject *workarounds(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *rows = PyDict_New();
    for (dpm_workaround each = 0; rows && each < DPM_WORKAROUND_COUNT; each++) {
        char versions[DPM_VERSIONS_BYTES];
        dpm_workaround_versions(each, versions);
        PyObject *row = Py_BuildValue("Nss", PyBool_FromLong(dpm_uses(each)), versions,
                                      dpm_workaround_text(each));
        if (!row || PyDict_SetItemString(rows, dpm_workaround_name(each), row) < 0)
            Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return rows;
}

#define FACT(name)                                                                                 \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))                \
    {                                                                                              \
        return PyBool_FromLong(dpm_##name());                                                      \
    }

FACT(allocation_spans_hosts)
FACT(may_wrap_daemons)
FACT(may_yield)
FACT(has_left)

PyMethodDef settings_functions[] = {
    {"configure", configure, METH_NOARGS, NULL},
    {"interpose", interpose, METH_O, NULL},
    {"show_settings", show_settings, METH_NOARGS, NULL},
    {"hide_settings", hide_settings, METH_NOARGS, NULL},
    {"site_setting", site_setting, METH_O, NULL},
    {"launcher_settings", launcher_settings, METH_O, NULL},
    {"workarounds", workarounds, METH_NOARGS, NULL},
    {"allocation_spans_hosts", allocation_spans_hosts, METH_NOARGS, NULL},
    {"placement_options", placement_options, METH_O, NULL},
    {"may_wrap_daemons", may_wrap_daemons, METH_NOARGS, NULL},
    {"may_yield", may_yield, METH_NOARGS, NULL},
    {"has_left", has_left, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
