/* An audit hook for the events that list, enter, open, make or remove a file or a folder. Python
 * raises events in id() and other common calls too, so a hook that is written in Python would slow
 * the user's steps. */
#include "module.h"

#include <string.h>

static bool is_about_a_file(const char *event)
{
    static const char *const names[] = {
        "open",        "os.listdir",    "os.scandir",      "os.remove", "os.rename",
        "os.truncate", "shutil.rmtree", "sqlite3.connect", "os.chdir",  "os.mkdir",
        "os.rmdir",    "os.link",       "os.symlink"};
    if (event[0] != 'o' && event[0] != 's')
        return false;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (strcmp(event, names[i]) == 0)
            return true;
    return false;
}

static int hook(const char *event, PyObject *args, void *listener)
{
    if (!is_about_a_file(event) || !Py_IsInitialized())
        return 0;
    PyObject *result = PyObject_CallFunction(listener, "sO", event, args);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

PyObject *audit_files(PyObject *Py_UNUSED(module), PyObject *listener)
{
    if (PySys_AddAuditHook(hook, Py_NewRef(listener)) < 0) /* a hook is never removed */
        return NULL;
    Py_RETURN_NONE;
}
