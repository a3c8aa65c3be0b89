/* Listing the regular files that this process has open only to write. Each of a cluster's
 * commands pays for it. */
#include "module.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

static const char DESCRIPTORS[] = "/proc/self/fd";
enum { MOST_TRIED = 256 };

/* Return 1 if the descriptor is open, 0 if it is not, and -1 on an error. */
static int note_output(PyObject *found, int descriptor)
{
    struct stat file;
    int flags = fcntl(descriptor, F_GETFL);
    if (flags < 0 || (flags & O_ACCMODE) != O_WRONLY || fstat(descriptor, &file) < 0 ||
        !S_ISREG(file.st_mode) || !file.st_nlink)
        return flags >= 0;
    PyObject *key =
        Py_BuildValue("KK", (unsigned long long)file.st_dev, (unsigned long long)file.st_ino);
    PyObject *value = PyLong_FromLong(descriptor);
    bool is_noted = key && value && PyDict_SetItem(found, key, value) == 0;
    Py_XDECREF(key);
    Py_XDECREF(value);
    return is_noted ? 1 : -1;
}

/* From Linux 6.2, the folder's size is the number of descriptors. Before, it is 0. */
static off_t count_descriptors(void)
{
    struct stat folder;
    return stat(DESCRIPTORS, &folder) == 0 ? folder.st_size : 0;
}

/* Trying the low numbers takes less time than reading the folder. Return whether that found all. */
static bool try_in_order(PyObject *found)
{
    off_t count = count_descriptors(), seen = 0;
    for (int descriptor = 0; seen < count && descriptor < MOST_TRIED; descriptor++) {
        int state = note_output(found, descriptor);
        if (state < 0)
            return false;
        seen += state;
    }
    return count > 0 && seen == count && count_descriptors() == count;
}

static void read_folder(PyObject *found)
{
    DIR *folder = opendir(DESCRIPTORS);
    if (!folder) {
        PyErr_SetFromErrnoWithFilename(PyExc_OSError, DESCRIPTORS);
        return;
    }
    for (struct dirent *entry; (entry = readdir(folder));)
        if (entry->d_name[0] != '.' && note_output(found, (int)strtol(entry->d_name, NULL, 10)) < 0)
            break;
    closedir(folder);
}

PyObject *list_outputs(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *found = PyDict_New();
    if (found && !try_in_order(found) && !PyErr_Occurred())
        read_folder(found);
    if (PyErr_Occurred())
        Py_CLEAR(found);
    return found;
}
