/* The methods of dpm._core.Job that send a store somewhere, or fill one. */
#include "job_type.h"
#include "stores.h"

#include <sys/mman.h>
#include <unistd.h>

static PyObject *move_store(job_object *self, PyObject *args)
{
    PyObject *data, *room;
    int old_rank, status = DPM_OK;
    if (!PyArg_ParseTuple(args, "OiO", &data, &old_rank, &room) || !is_usable(self))
        return NULL;
    python_store old, new = {0};
    if (open_full_store(&old, data, old_rank) && open_empty_store(&new, room))
        UNLOCKED(status, dpm_move_store(WORLD, &old.store, &new.store));
    bool lacks_room = status == DPM_ERR_MEMORY;
    PyObject *problem = lacks_room ? decode(dpm_error_message()) : Py_NewRef(Py_None);
    PyObject *moved = finish_store(&new, lacks_room ? DPM_OK : status);
    close_store(&old);
    return Py_BuildValue("NN", moved, problem);
}

/* ---- Checkpoints ---- */

/* The function is `review` in dpm/_checkpoint/loading.py. */
static int review(void *function, const char *folder, bool is_old, dpm_bytes *text)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *answer = PyObject_CallFunction(function, "Niy#", PyUnicode_DecodeFSDefault(folder),
                                             is_old, text->data, (Py_ssize_t)text->size);
    const char *words = "";
    Py_ssize_t size = 0;
    int status, error = 0;
    char *copy = NULL;
    if (!answer || !PyArg_ParseTuple(answer, "iy#", &error, &words, &size))
        status = dpm_fail(DPM_ERR_USAGE, "rank 0 could not read the manifest in %s", folder);
    else if (error)
        status = error > 0 ? dpm_unreadable(words, error) : dpm_fail(DPM_ERR_DAMAGED, "%s", words);
    else {
        copy = malloc((size_t)size + 1);
        status = copy ? DPM_OK : dpm_no_memory();
    }
    if (copy) {
        free(text->data);
        *text = (dpm_bytes){memcpy(copy, words, (size_t)size + 1), (size_t)size};
    }
    Py_XDECREF(answer);
    PyGILState_Release(gil);
    return status;
}

static PyObject *take_path(char *path)
{
    PyObject *made = path ? PyUnicode_DecodeFSDefault(path) : Py_NewRef(Py_None);
    free(path);
    return made;
}

static PyObject *load_checkpoint(job_object *self, PyObject *args)
{
    const char *root;
    dpm_reviewer reviewer = {.review = review};
    dpm_loaded loaded = {0};
    int status = DPM_OK;
    if (!PyArg_ParseTuple(args, "yO", &root, &reviewer.context) || !is_usable(self))
        return NULL;
    python_store store;
    if (open_empty_store(&store, Py_None))
        UNLOCKED(status, dpm_load_checkpoint(WORLD, root, &reviewer, &store.store, &loaded));
    PyObject *data = finish_store(&store, status);
    if (data)
        return Py_BuildValue("NNNNK", take_bytes_object(loaded.lineage), take_path(loaded.folder),
                             take_bytes_object(loaded.manifest), data,
                             (unsigned long long)loaded.bytes);
    dpm_free_loaded(&loaded);
    return NULL;
}

static PyObject *find_saved_size(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *root;
    dpm_reviewer reviewer = {.review = review};
    int size, status;
    if (!PyArg_ParseTuple(args, "yO", &root, &reviewer.context))
        return NULL;
    WITHOUT_GIL(status, dpm_find_saved_size(root, &reviewer, &size));
    if (PyErr_Occurred())
        return NULL;
    return status == DPM_OK ? PyLong_FromLong(size) : raise_status(status);
}

static void call_back(void *function)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallNoArgs(function);
    if (!result)
        PyErr_WriteUnraisable(function);
    Py_XDECREF(result);
    PyGILState_Release(gil);
}

static PyObject *begin_save(job_object *self, PyObject *args)
{
    PyObject *data, *on_commit;
    dpm_save_options options = {.on_commit = call_back};
    int may_go_on, status = DPM_OK;
    if (!PyArg_ParseTuple(args, "OyO&O&pO", &data, &options.root, to_bytes, &options.lineage,
                          to_bytes, &options.facts, &may_go_on, &on_commit) ||
        !is_usable(self))
        return NULL;
    options.may_go_on = may_go_on;
    options.context = on_commit;
    Py_XSETREF(self->on_commit, Py_NewRef(on_commit));
    python_store store;
    bool is_open = open_full_store(&store, data, dpm_job_rank(self->job));
    if (is_open)
        UNLOCKED(status, dpm_begin_save(WORLD, &store.store, &options, &self->save));
    close_store(&store);
    if (!is_open)
        return NULL;
    return status == DPM_OK ? PyBool_FromLong(dpm_is_behind(self->save)) : raise_status(status);
}

static PyObject *finish_save(job_object *self, PyObject *has_died)
{
    dpm_save *save = self->save;
    char *folder = NULL;
    int status = DPM_OK;
    if (!is_usable(self))
        return NULL;
    self->save = NULL;
    if (save)
        UNLOCKED(status, dpm_finish_save(save, has_died == Py_True, &folder));
    if (status == DPM_OK)
        return take_path(folder);
    free(folder);
    return raise_status(status);
}

static PyObject *pace_saves(job_object *self, PyObject *args)
{
    double seconds;
    if (!PyArg_ParseTuple(args, "d", &seconds))
        return NULL;
    RETURN_BLOCKING((dpm_pace_saves(WORLD, seconds), DPM_OK));
}

BLOCKING_METHOD(owe_save, (dpm_owe_save(WORLD), DPM_OK))

static PyObject *note_save(job_object *self, PyObject *args)
{
    double seconds;
    if (!PyArg_ParseTuple(args, "d", &seconds))
        return NULL;
    RETURN_BLOCKING((dpm_note_save(WORLD, seconds), DPM_OK));
}

static const char lock_name[] = "dpm lock";

static void free_lock(PyObject *capsule)
{
    dpm_unlock_directory(PyCapsule_GetPointer(capsule, lock_name));
}

static PyObject *lock_directory(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *root;
    double seconds;
    dpm_lock *lock;
    int status;
    if (!PyArg_ParseTuple(args, "yd", &root, &seconds))
        return NULL;
    WITHOUT_GIL(status, dpm_lock_directory(root, seconds, &lock));
    return status == DPM_OK ? PyCapsule_New(lock, lock_name, free_lock) : raise_status(status);
}

/* ---- Snapshots ---- */

#define GUARD dpm_job_guard(self->job)

BLOCKING_METHOD(certify, dpm_certify(WORLD))
BLOCKING_METHOD(drop_snapshots, (dpm_drop_snapshots(GUARD), DPM_OK))

static PyObject *take_snapshot(job_object *self, PyObject *args)
{
    PyObject *data;
    long long steps;
    double started;
    int status = DPM_OK;
    if (!PyArg_ParseTuple(args, "OLd", &data, &steps, &started) || !is_usable(self))
        return NULL;
    python_store store;
    bool is_open = open_full_store(&store, data, dpm_job_rank(self->job));
    if (is_open)
        UNLOCKED(status, dpm_take_snapshot(GUARD, &store.store, steps, started));
    close_store(&store);
    return is_open ? none_or_raise(status) : NULL;
}

static PyObject *repair(job_object *self, PyObject *args)
{
    long long steps, step;
    int size, status;
    if (!PyArg_ParseTuple(args, "LL", &steps, &step) || !is_usable(self))
        return NULL;
    dpm_progress progress = {steps, step, dpm_job_now(self->job)};
    UNLOCKED(status, dpm_repair(GUARD, &progress, &size));
    return status == DPM_OK ? Py_BuildValue("id", size, progress.time) : raise_status(status);
}

static PyObject *restore_snapshot(job_object *self, PyObject *Py_UNUSED(unused))
{
    int witness = 0, status = DPM_OK;
    uint64_t bytes = 0;
    if (!is_usable(self))
        return NULL;
    python_store store;
    if (open_empty_store(&store, Py_None))
        UNLOCKED(status, dpm_restore_snapshot(GUARD, &store.store, &witness, &bytes));
    return Py_BuildValue("NiK", finish_store(&store, status), witness, (unsigned long long)bytes);
}

/* ---- Functions ---- */

static PyObject *prepare_cipher(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    dpm_prepare_cipher();
    Py_RETURN_NONE;
}

static PyObject *count_free_bytes(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *root;
    return PyArg_ParseTuple(args, "y", &root) ? PyLong_FromLongLong(dpm_count_free_bytes(root))
                                              : NULL;
}

static PyObject *can_spare(PyObject *Py_UNUSED(module), PyObject *args)
{
    double bytes;
    return PyArg_ParseTuple(args, "d", &bytes) ? PyBool_FromLong(dpm_can_spare(bytes)) : NULL;
}

/* Whether that item of the tuple is an array whose memory is NumPy's, and nothing else leads to. */
static PyObject *is_sole_holder(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *holder;
    Py_ssize_t index;
    if (!PyArg_ParseTuple(args, "On", &holder, &index) || !import_numpy())
        return NULL;
    PyObject *array = PyTuple_GetItem(holder, index);
    if (!array)
        return NULL;
    while (array && PyArray_CheckExact(array) && Py_REFCNT(array) == 1) {
        if (PyArray_CHKFLAGS((PyArrayObject *)array, NPY_ARRAY_OWNDATA | NPY_ARRAY_CARRAY))
            Py_RETURN_TRUE;
        array = PyArray_BASE((PyArrayObject *)array);
    }
    Py_RETURN_FALSE;
}

static void release_pages(char *start, char *end)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    start += -(uintptr_t)start % page;
    end -= (uintptr_t)end % page;
    if (start < end)
        madvise(start, (size_t)(end - start), MADV_DONTNEED);
}

/* Give back the pages of such an array's memory that lie outside a contiguous view of it. */
static PyObject *release_around(PyObject *Py_UNUSED(module), PyObject *view)
{
    char *start;
    if (!to_data(view, (void *)&start))
        return NULL;
    if (!start)
        Py_RETURN_NONE;
    PyArrayObject *whole = (PyArrayObject *)view;
    while (PyArray_BASE(whole) && PyArray_Check(PyArray_BASE(whole)))
        whole = (PyArrayObject *)PyArray_BASE(whole);
    release_pages(PyArray_BYTES(whole), start);
    release_pages(start + PyArray_NBYTES((PyArrayObject *)view),
                  PyArray_BYTES(whole) + PyArray_NBYTES(whole));
    Py_RETURN_NONE;
}

PyMethodDef job_store_methods[] = {
    {"move_store", FUNCTION(move_store), METH_VARARGS, NULL},
    {"load_checkpoint", FUNCTION(load_checkpoint), METH_VARARGS, NULL},
    {"begin_save", FUNCTION(begin_save), METH_VARARGS, NULL},
    {"finish_save", FUNCTION(finish_save), METH_O, NULL},
    {"pace_saves", FUNCTION(pace_saves), METH_VARARGS, NULL},
    {"owe_save", FUNCTION(owe_save), METH_NOARGS, NULL},
    {"note_save", FUNCTION(note_save), METH_VARARGS, NULL},
    {"certify", FUNCTION(certify), METH_NOARGS, NULL},
    {"drop_snapshots", FUNCTION(drop_snapshots), METH_NOARGS, NULL},
    {"take_snapshot", FUNCTION(take_snapshot), METH_VARARGS, NULL},
    {"repair", FUNCTION(repair), METH_VARARGS, NULL},
    {"restore_snapshot", FUNCTION(restore_snapshot), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMethodDef store_functions[] = {
    {"find_saved_size", find_saved_size, METH_VARARGS, NULL},
    {"lock_directory", lock_directory, METH_VARARGS, NULL},
    {"prepare_cipher", prepare_cipher, METH_NOARGS, NULL},
    {"count_free_bytes", count_free_bytes, METH_VARARGS, NULL},
    {"can_spare", can_spare, METH_VARARGS, NULL},
    {"is_sole_holder", is_sole_holder, METH_VARARGS, NULL},
    {"release_around", release_around, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
