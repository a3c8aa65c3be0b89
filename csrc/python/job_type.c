/* dpm._core.Job: a dpm_job. The stub, dpm/_core.pyi, describes the methods. */
#include "module.h"

#include "job.h"

typedef struct {
    PyObject ob_base;
    dpm_job *job;
    bool busy;
    PyObject *greeting; /* the arrays that job->greeting points into */
    dpm_bytes *parts;
} job_object;

static bool is_usable(job_object *self)
{
    return is_free(self->job, self->busy, "job");
}

static job_object *allocate(PyObject *module)
{
    PyTypeObject *type = ((module_state *)PyModule_GetState(module))->job_type;
    return (job_object *)type->tp_alloc(type, 0);
}

PyObject *create_job(PyObject *module, PyObject *args)
{
    MPI_Comm comm;
    int size, leavers, keep_root, status;
    if (!PyArg_ParseTuple(args, "O&iip", to_comm, &comm, &size, &leavers, &keep_root))
        return NULL;
    job_object *self = allocate(module);
    if (!self)
        return NULL;
    WITHOUT_GIL(status, dpm_job_create(comm, size, (dpm_leavers)leavers, keep_root, &self->job));
    return keep_or_raise((PyObject *)self, status);
}

PyObject *arrive_job(PyObject *module, PyObject *Py_UNUSED(unused))
{
    int status;
    job_object *self = allocate(module);
    if (!self)
        return NULL;
    WITHOUT_GIL(status, dpm_job_arrive(&self->job));
    return keep_or_raise((PyObject *)self, status);
}

/* Closing is collective, so an open job is left as it is, with what it points to. */
static void deallocate(job_object *self)
{
    PyTypeObject *type = Py_TYPE(self);
    if (!self->job && !dpm_has_abandoned_spawn()) {
        Py_XDECREF(self->greeting);
        PyMem_Free(self->parts);
    }
    type->tp_free(self);
    Py_DECREF(type);
}

static int to_layout(PyObject *tuple, void *result)
{
    dpm_layout *layout = result;
    Py_ssize_t outer, row_bytes;
    long long length;
    if (!PyArg_ParseTuple(tuple, "nLnip", &outer, &length, &row_bytes, &layout->halo,
                          &layout->periodic))
        return 0;
    layout->outer = (size_t)outer;
    layout->length = length;
    layout->row_bytes = (size_t)row_bytes;
    return 1;
}

/* ---- Membership ---- */

static PyObject *set_greeting(job_object *self, PyObject *arrays)
{
    if (!is_usable(self))
        return NULL;
    if (self->greeting || !dpm_is_owner(self->job) || !PyTuple_Check(arrays))
        return PyErr_Format(PyExc_TypeError, "the owner sets one tuple as the greeting");
    self->greeting = Py_NewRef(arrays);
    self->parts = PyMem_Calloc((size_t)PyTuple_GET_SIZE(arrays), sizeof *self->parts);
    if (!self->parts)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arrays); i++) {
        PyObject *array = PyTuple_GET_ITEM(arrays, i);
        if (!to_data(array, (void *)&self->parts[i].data))
            return NULL;
        self->parts[i].size = array == Py_None ? 0 : (size_t)PyArray_NBYTES((PyArrayObject *)array);
    }
    self->job->greeting = (dpm_greeting){self->parts, (int)PyTuple_GET_SIZE(arrays)};
    Py_RETURN_NONE;
}

static PyObject *take_greeting(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    dpm_greeting *greeting = &self->job->greeting;
    PyObject *list = PyList_New(dpm_is_owner(self->job) ? 0 : greeting->count);
    for (Py_ssize_t i = 0; list && i < PyList_GET_SIZE(list); i++) {
        dpm_bytes *part = &greeting->parts[i];
        PyObject *copy = PyByteArray_FromStringAndSize(part->data, (Py_ssize_t)part->size);
        free(part->data);
        *part = (dpm_bytes){0};
        PyList_SET_ITEM(list, i, copy);
        if (!copy)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *set_command(job_object *self, PyObject *args)
{
    PyObject *words;
    int reserve, status;
    if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &words, &reserve) || !is_usable(self))
        return NULL;
    const char **command = to_strings(words);
    if (!command)
        return NULL;
    WITHOUT_GIL(status, dpm_job_set_command(self->job, command, reserve));
    PyMem_Free((void *)command);
    return none_or_raise(status);
}

static PyObject *spawn(job_object *self, PyObject *args)
{
    PyObject *words, *labels;
    int count, status = DPM_OK;
    if (!PyArg_ParseTuple(args, "O!iO!", &PyTuple_Type, &words, &count, &PyTuple_Type, &labels) ||
        !is_usable(self))
        return NULL;
    const char **command = to_strings(words), **names = command ? to_strings(labels) : NULL;
    bool converted = names != NULL;
    self->busy = true;
    if (converted)
        WITHOUT_GIL(status, dpm_job_spawn(self->job, command, count, names[0] ? names : NULL));
    self->busy = false;
    PyMem_Free((void *)command);
    PyMem_Free((void *)names);
    return converted ? none_or_raise(status) : NULL;
}

static PyObject *enter(job_object *self, PyObject *args)
{
    const char *problem;
    if (!PyArg_ParseTuple(args, "z", &problem))
        return NULL;
    RETURN_BLOCKING(dpm_job_enter(self->job, problem));
}

static PyObject *evict(job_object *self, PyObject *args)
{
    int rank;
    if (!PyArg_ParseTuple(args, "i", &rank))
        return NULL;
    RETURN_BLOCKING(dpm_job_evict(self->job, rank));
}

static PyObject *poll_job(job_object *self, PyObject *Py_UNUSED(unused))
{
    int changed, status;
    BLOCKING(status, dpm_job_poll(self->job, &changed));
    return status == DPM_OK ? PyBool_FromLong(changed) : raise_status(status);
}

static PyObject *wait_parked(job_object *self, PyObject *args)
{
    double timeout_seconds;
    if (!PyArg_ParseTuple(args, "d", &timeout_seconds))
        return NULL;
    RETURN_BLOCKING(dpm_job_wait(self->job, timeout_seconds));
}

static PyObject *end(job_object *self, PyObject *Py_UNUSED(unused))
{
    RETURN_BLOCKING(dpm_job_end(self->job));
}

static PyObject *close_job(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!self->job)
        Py_RETURN_NONE;
    RETURN_BLOCKING(dpm_job_close(&self->job));
}

static PyObject *take_comm(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    MPI_Fint handle = MPI_Comm_c2f(self->job->comm);
    self->job->comm = MPI_COMM_NULL;
    return PyLong_FromLong(handle);
}

static PyObject *job_clock(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    return wrap_clock(PyType_GetModuleState(Py_TYPE(self)), dpm_job_clock(self->job));
}

static PyObject *now(job_object *self, PyObject *Py_UNUSED(unused))
{
    return is_usable(self) ? PyFloat_FromDouble(dpm_job_now(self->job)) : NULL;
}

static PyObject *name_in_crashes(job_object *self, PyObject *tells_others)
{
    if (!is_usable(self))
        return NULL;
    describe_crashes(self->job, PyObject_IsTrue(tells_others));
    Py_RETURN_NONE;
}

static PyObject *place_of(job_object *self, PyObject *args)
{
    int rank, place = 0;
    if (!PyArg_ParseTuple(args, "i", &rank) || !is_usable(self))
        return NULL;
    const dpm_transit *transit = &self->job->transit;
    while (place < transit->size && transit->new_ranks[place] != rank)
        place++;
    return PyLong_FromLong(place);
}

static PyObject *processes(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    PyObject *list = PyList_New(self->job->shared.process_count);
    for (Py_ssize_t i = 0; list && i < PyList_GET_SIZE(list); i++) {
        const dpm_process *who = &self->job->processes[i];
        PyObject *row = Py_BuildValue("iNiNi", who->id, decode(who->name), who->rank,
                                      decode(who->host), who->pid);
        PyList_SET_ITEM(list, i, row);
        if (!row)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *hosts(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    PyObject *list = PyList_New(0);
    for (int site = 0; list && site < self->job->shared.host_count; site++) {
        const dpm_host *host = &self->job->hosts[site];
        PyObject *row = Py_BuildValue("Ni", decode(host->name), host->slots);
        if (!row || (!host->is_spent && PyList_Append(list, row) < 0))
            Py_CLEAR(list);
        Py_XDECREF(row);
    }
    return list;
}

static PyObject *warning(job_object *self, PyObject *Py_UNUSED(unused))
{
    const char *text = self->job && !self->busy ? dpm_job_warning(self->job) : NULL;
    return text ? decode(text) : Py_NewRef(Py_None);
}

/* ---- Steps and plans ---- */

static PyObject *step(job_object *self, PyObject *Py_UNUSED(unused))
{
    int due, status;
    if (!is_usable(self))
        return NULL;
    bool votes = dpm_step_votes(self->job);
    if (votes)
        BLOCKING(status, dpm_job_step(self->job, &due));
    else
        status = dpm_job_step(self->job, &due);
    return status == DPM_OK ? PyLong_FromLong(votes | due << 1 | self->job->votes.agreed << 2)
                            : raise_status(status);
}

static PyObject *longest_or_raise(job_object *self, int status)
{
    return status == DPM_OK ? PyFloat_FromDouble(self->job->votes.result.longest)
                            : raise_status(status);
}

static PyObject *open_loop(job_object *self, PyObject *args)
{
    const char *call;
    long long first;
    int resuming, status;
    double longest;
    if (!PyArg_ParseTuple(args, "sLpd", &call, &first, &resuming, &longest))
        return NULL;
    BLOCKING(status, dpm_open_loop(self->job, call, first, resuming, longest));
    return longest_or_raise(self, status);
}

static PyObject *agree(job_object *self, PyObject *args)
{
    const char *call, *message = "";
    unsigned long long details;
    int problem = DPM_OK, status;
    double longest = 0;
    if (!PyArg_ParseTuple(args, "sK|d(is)", &call, &details, &longest, &problem, &message))
        return NULL;
    dpm_set_message("%s", message);
    BLOCKING(status, dpm_agree(self->job, call, details, problem, longest));
    return longest_or_raise(self, status);
}

static PyObject *resize(job_object *self, PyObject *args)
{
    int size, wait;
    if (!PyArg_ParseTuple(args, "ip", &size, &wait))
        return NULL;
    RETURN_BLOCKING(dpm_job_resize(self->job, size, wait));
}

static PyObject *grow(job_object *self, PyObject *args)
{
    const char *hosts;
    int by, wait;
    if (!PyArg_ParseTuple(args, "isp", &by, &hosts, &wait))
        return NULL;
    RETURN_BLOCKING(dpm_job_grow(self->job, by, hosts, wait));
}

/* From a size, a dpm_refit, a ticket and hosts. */
static bool parse_target(PyObject *args, dpm_growth *growth, const char **hosts)
{
    int refit = DPM_KEEP_HOSTS;
    bool parsed = PyArg_ParseTuple(args, "iiis", &growth->size, &refit, &growth->ticket, hosts);
    growth->refit = (dpm_refit)refit;
    return parsed;
}

static PyObject *refit(job_object *self, PyObject *args)
{
    const char *hosts;
    dpm_growth growth = {0};
    if (!parse_target(args, &growth, &hosts))
        return NULL;
    RETURN_BLOCKING(dpm_refit_hosts(self->job, growth, hosts));
}

static PyObject *shrink(job_object *self, PyObject *args)
{
    int by;
    if (!PyArg_ParseTuple(args, "i", &by))
        return NULL;
    RETURN_BLOCKING(dpm_job_shrink(self->job, by));
}

static PyObject *remove_ranks(job_object *self, PyObject *args)
{
    void *ranks;
    int count;
    if (!PyArg_ParseTuple(args, "O&i", to_data, &ranks, &count))
        return NULL;
    RETURN_BLOCKING(dpm_job_remove(self->job, ranks, count));
}

static PyObject *request_resize(job_object *self, PyObject *args)
{
    int size;
    if (!PyArg_ParseTuple(args, "i", &size) || !is_usable(self))
        return NULL;
    return none_or_raise(dpm_job_request_resize(self->job, size));
}

static PyObject *request_remove(job_object *self, PyObject *args)
{
    int rank;
    if (!PyArg_ParseTuple(args, "i", &rank) || !is_usable(self))
        return NULL;
    return none_or_raise(dpm_job_request_remove(self->job, rank));
}

static PyObject *limit_size(job_object *self, PyObject *args)
{
    int size;
    const char *reason;
    if (!PyArg_ParseTuple(args, "is", &size, &reason) || !is_usable(self))
        return NULL;
    dpm_job_limit_size(self->job, size, reason);
    Py_RETURN_NONE;
}

static PyObject *complete_plan(job_object *self, PyObject *Py_UNUSED(unused))
{
    RETURN_BLOCKING(dpm_complete_plan(self->job));
}

/* ---- The outside ---- */

static PyObject *pass_on_request(job_object *self, PyObject *args)
{
    const char *hosts;
    dpm_growth growth = {0};
    if (!parse_target(args, &growth, &hosts) || !is_usable(self))
        return NULL;
    return none_or_raise(dpm_pass_on_request(self->job, growth, hosts));
}

static PyObject *take_reply(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    if (!self->job->reply.text[0])
        Py_RETURN_NONE;
    PyObject *reply = Py_BuildValue("iN", self->job->reply.status, decode(self->job->reply.text));
    self->job->reply.text[0] = '\0';
    return reply;
}

static PyObject *send_note(job_object *self, PyObject *args)
{
    const char *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &data, &size))
        return NULL;
    RETURN_BLOCKING(dpm_send_note(self->job, data, (size_t)size));
}

static PyObject *take_note(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (!is_usable(self))
        return NULL;
    dpm_text *note = self->job->notes;
    if (!note)
        Py_RETURN_NONE;
    size_t size;
    memcpy(&size, note->text, sizeof size);
    PyObject *bytes = PyBytes_FromStringAndSize(note->text + sizeof size, (Py_ssize_t)size);
    self->job->notes = note->next;
    free(note);
    return bytes;
}

static PyObject *raise_flags(job_object *self, PyObject *args)
{
    int flags;
    if (!PyArg_ParseTuple(args, "i", &flags))
        return NULL;
    if (self->job)
        dpm_raise_flags(self->job, flags);
    Py_RETURN_NONE;
}

/* ---- Stopping. The last three are for the watching thread too. ---- */

static PyObject *settle(job_object *self, PyObject *args)
{
    const char *why;
    if (!PyArg_ParseTuple(args, "s", &why))
        return NULL;
    RETURN_BLOCKING(dpm_settle(self->job, why));
}

static PyObject *resume(job_object *self, PyObject *args)
{
    int stopped;
    if (!PyArg_ParseTuple(args, "p", &stopped) || !is_usable(self))
        return NULL;
    return PyBool_FromLong(dpm_resume(self->job, stopped));
}

static PyObject *report_break(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (self->job)
        dpm_report_break(self->job);
    Py_RETURN_NONE;
}

static PyObject *fail(job_object *self, PyObject *args)
{
    const char *reason;
    if (!PyArg_ParseTuple(args, "s", &reason))
        return NULL;
    RETURN_BLOCKING(dpm_job_fail(self->job, reason));
}

static PyObject *watch(job_object *self, PyObject *Py_UNUSED(unused))
{
    int status;
    WITHOUT_GIL(status, dpm_job_watch(self->job));
    return status == DPM_OK ? Py_NewRef(Py_None) : decode(dpm_error_message());
}

static PyObject *is_left_behind(job_object *self, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(self->job && dpm_is_left_behind(self->job));
}

static PyObject *give_up_waiting(job_object *self, PyObject *Py_UNUSED(unused))
{
    if (self->job)
        dpm_give_up_waiting(self->job);
    Py_RETURN_NONE;
}

/* ---- Recovery ---- */

static PyObject *protect(job_object *self, PyObject *Py_UNUSED(unused))
{
    return is_usable(self) ? PyBool_FromLong(dpm_protect(self->job)) : NULL;
}

static PyObject *note_comms(job_object *self, PyObject *Py_UNUSED(unused))
{
    RETURN_BLOCKING((dpm_note_comms(self->job), DPM_OK));
}

static PyObject *has_lost(job_object *self, PyObject *Py_UNUSED(unused))
{
    bool lost;
    BLOCKING(lost, dpm_has_lost(self->job));
    return PyBool_FromLong(lost);
}

static PyObject *regroup(job_object *self, PyObject *Py_UNUSED(unused))
{
    RETURN_BLOCKING(dpm_regroup(self->job));
}

static PyObject *reopen(job_object *self, PyObject *array)
{
    void *ranks;
    if (!to_data(array, (void *)&ranks))
        return NULL;
    RETURN_BLOCKING(dpm_reopen(self->job, ranks));
}

/* ---- Data ---- */

static PyObject *change(job_object *self, PyObject *Py_UNUSED(unused))
{
    RETURN_BLOCKING(dpm_job_change(self->job));
}

static PyObject *broadcast(job_object *self, PyObject *args)
{
    char *data;
    Py_ssize_t size;
    int status;
    if (!PyArg_ParseTuple(args, "y#", &data, &size))
        return NULL;
    Py_ssize_t own_size = size;
    BLOCKING(status, dpm_job_broadcast(self->job, &size, sizeof size));
    PyObject *bytes = status == DPM_OK ? PyBytes_FromStringAndSize(own_size ? data : NULL, size)
                                       : raise_status(status);
    if (!bytes)
        return NULL;
    WITHOUT_GIL(status, dpm_job_broadcast(self->job, PyBytes_AS_STRING(bytes), (size_t)size));
    if (status == DPM_OK)
        return bytes;
    Py_DECREF(bytes);
    return raise_status(status);
}

static PyObject *move(job_object *self, PyObject *args)
{
    dpm_layout layout;
    void *old_block, *new_block;
    if (!PyArg_ParseTuple(args, "O&O&O&", to_layout, &layout, to_data, &old_block, to_data,
                          &new_block))
        return NULL;
    RETURN_BLOCKING(dpm_job_move(self->job, &layout, old_block, new_block));
}

static PyObject *move_rows(job_object *self, PyObject *args)
{
    void *rows;
    Py_ssize_t count, row_bytes;
    array_maker maker = {0};
    int status;
    if (!PyArg_ParseTuple(args, "O&nnO", to_data, &rows, &count, &row_bytes, &maker.make))
        return NULL;
    BLOCKING(status, dpm_job_move_rows(self->job, rows, (size_t)count, (size_t)row_bytes, make_rows,
                                       &maker));
    return made_rows(&maker, status);
}

static PyObject *commit(job_object *self, PyObject *Py_UNUSED(unused))
{
    uint64_t bytes_moved = 0;
    int status;
    BLOCKING(status, dpm_job_commit(self->job, &bytes_moved));
    return status == DPM_OK ? PyLong_FromUnsignedLongLong(bytes_moved) : raise_status(status);
}

static PyObject *update_halo(job_object *self, PyObject *args)
{
    dpm_layout layout;
    void *block;
    unsigned key;
    if (!PyArg_ParseTuple(args, "O&O&I", to_layout, &layout, to_data, &block, &key))
        return NULL;
    RETURN_BLOCKING(dpm_job_update_halo(self->job, &layout, block, key));
}

static PyObject *gather(job_object *self, PyObject *args)
{
    dpm_layout layout;
    void *block, *whole;
    int root;
    if (!PyArg_ParseTuple(args, "O&O&O&i", to_layout, &layout, to_data, &block, to_data, &whole,
                          &root))
        return NULL;
    RETURN_BLOCKING(dpm_job_gather(self->job, &layout, block, whole, root));
}

/* ---- Attributes ---- */

#define GETTER(name, value)                                                                        \
    static PyObject *get_##name(job_object *self, void *Py_UNUSED(closure))                        \
    {                                                                                              \
        return is_usable(self) ? (value) : NULL;                                                   \
    }
#define ATTRIBUTE(name) {#name, (getter)get_##name, NULL, NULL, NULL}

GETTER(state, PyLong_FromLong(dpm_job_state(self->job)))
GETTER(rank, PyLong_FromLong(dpm_job_rank(self->job)))
GETTER(size, PyLong_FromLong(dpm_job_size(self->job)))
GETTER(id, PyLong_FromLong(dpm_job_id(self->job)))
GETTER(generation, PyLong_FromLong(dpm_job_generation(self->job)))
GETTER(stall_seconds, PyFloat_FromDouble(self->job->stall_seconds))
GETTER(awaited_size, PyLong_FromLong(self->job->plan.growth.size))
GETTER(old_size, PyLong_FromLong(self->job->transit.old_size))
GETTER(size_limit, PyLong_FromLong(self->job->plan.limit))
GETTER(is_drained, PyBool_FromLong(self->job->hosts[self->job->self.site].slots == 0))
GETTER(ticket, PyLong_FromLong(self->job->shared.ticket))
GETTER(is_asker, PyBool_FromLong(self->job->self.id == dpm_world_asker(self->job)))
GETTER(process_count, PyLong_FromLong(self->job->shared.process_count))
GETTER(has_joiners, PyBool_FromLong(self->job->transit.size > self->job->transit.old_size))
GETTER(has_leavers, PyBool_FromLong(self->job->transit.size > self->job->size))
GETTER(inner, PyLong_FromLong(MPI_Comm_c2f(self->job->inner)))
GETTER(pool, PyLong_FromLong(MPI_Comm_c2f(self->job->pool)))

/* Python may make communicators from it. */
static PyObject *get_transit(job_object *self, void *Py_UNUSED(closure))
{
    int status;
    BLOCKING(status, dpm_finish_world(self->job));
    return status == DPM_OK ? PyLong_FromLong(MPI_Comm_c2f(self->job->transit.comm))
                            : raise_status(status);
}

static PyGetSetDef attributes[] = {
    ATTRIBUTE(state),
    ATTRIBUTE(rank),
    ATTRIBUTE(size),
    ATTRIBUTE(id),
    ATTRIBUTE(generation),
    ATTRIBUTE(stall_seconds),
    ATTRIBUTE(inner),
    ATTRIBUTE(transit),
    ATTRIBUTE(pool),
    ATTRIBUTE(has_joiners),
    ATTRIBUTE(has_leavers),
    ATTRIBUTE(is_asker),
    ATTRIBUTE(awaited_size),
    ATTRIBUTE(process_count),
    ATTRIBUTE(ticket),
    ATTRIBUTE(size_limit),
    ATTRIBUTE(is_drained),
    ATTRIBUTE(old_size),
    {0},
};

static PyMethodDef methods[] = {
    {"set_greeting", FUNCTION(set_greeting), METH_O, NULL},
    {"take_greeting", FUNCTION(take_greeting), METH_NOARGS, NULL},
    {"set_command", FUNCTION(set_command), METH_VARARGS, NULL},
    {"spawn", FUNCTION(spawn), METH_VARARGS, NULL},
    {"enter", FUNCTION(enter), METH_VARARGS, NULL},
    {"evict", FUNCTION(evict), METH_VARARGS, NULL},
    {"poll", FUNCTION(poll_job), METH_NOARGS, NULL},
    {"wait", FUNCTION(wait_parked), METH_VARARGS, NULL},
    {"end", FUNCTION(end), METH_NOARGS, NULL},
    {"close", FUNCTION(close_job), METH_NOARGS, NULL},
    {"take_comm", FUNCTION(take_comm), METH_NOARGS, NULL},
    {"clock", FUNCTION(job_clock), METH_NOARGS, NULL},
    {"now", FUNCTION(now), METH_NOARGS, NULL},
    {"name_in_crashes", FUNCTION(name_in_crashes), METH_O, NULL},
    {"place_of", FUNCTION(place_of), METH_VARARGS, NULL},
    {"processes", FUNCTION(processes), METH_NOARGS, NULL},
    {"hosts", FUNCTION(hosts), METH_NOARGS, NULL},
    {"warning", FUNCTION(warning), METH_NOARGS, NULL},
    {"step", FUNCTION(step), METH_NOARGS, NULL},
    {"open_loop", FUNCTION(open_loop), METH_VARARGS, NULL},
    {"agree", FUNCTION(agree), METH_VARARGS, NULL},
    {"resize", FUNCTION(resize), METH_VARARGS, NULL},
    {"grow", FUNCTION(grow), METH_VARARGS, NULL},
    {"refit", FUNCTION(refit), METH_VARARGS, NULL},
    {"shrink", FUNCTION(shrink), METH_VARARGS, NULL},
    {"remove", FUNCTION(remove_ranks), METH_VARARGS, NULL},
    {"request_resize", FUNCTION(request_resize), METH_VARARGS, NULL},
    {"request_remove", FUNCTION(request_remove), METH_VARARGS, NULL},
    {"limit_size", FUNCTION(limit_size), METH_VARARGS, NULL},
    {"complete_plan", FUNCTION(complete_plan), METH_NOARGS, NULL},
    {"pass_on_request", FUNCTION(pass_on_request), METH_VARARGS, NULL},
    {"take_reply", FUNCTION(take_reply), METH_NOARGS, NULL},
    {"send_note", FUNCTION(send_note), METH_VARARGS, NULL},
    {"take_note", FUNCTION(take_note), METH_NOARGS, NULL},
    {"raise_flags", FUNCTION(raise_flags), METH_VARARGS, NULL},
    {"resume", FUNCTION(resume), METH_VARARGS, NULL},
    {"settle", FUNCTION(settle), METH_VARARGS, NULL},
    {"report_break", FUNCTION(report_break), METH_NOARGS, NULL},
    {"fail", FUNCTION(fail), METH_VARARGS, NULL},
    {"watch", FUNCTION(watch), METH_NOARGS, NULL},
    {"is_left_behind", FUNCTION(is_left_behind), METH_NOARGS, NULL},
    {"give_up_waiting", FUNCTION(give_up_waiting), METH_NOARGS, NULL},
    {"protect", FUNCTION(protect), METH_NOARGS, NULL},
    {"note_comms", FUNCTION(note_comms), METH_NOARGS, NULL},
    {"has_lost", FUNCTION(has_lost), METH_NOARGS, NULL},
    {"regroup", FUNCTION(regroup), METH_NOARGS, NULL},
    {"reopen", FUNCTION(reopen), METH_O, NULL},
    {"change", FUNCTION(change), METH_NOARGS, NULL},
    {"broadcast", FUNCTION(broadcast), METH_VARARGS, NULL},
    {"move", FUNCTION(move), METH_VARARGS, NULL},
    {"move_rows", FUNCTION(move_rows), METH_VARARGS, NULL},
    {"commit", FUNCTION(commit), METH_NOARGS, NULL},
    {"update_halo", FUNCTION(update_halo), METH_VARARGS, NULL},
    {"gather", FUNCTION(gather), METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, (void *)deallocate},
    {Py_tp_methods, methods},
    {Py_tp_getset, attributes},
    {0, NULL},
};

PyType_Spec job_spec = {"dpm._core.Job", sizeof(job_object), 0, SEALED_TYPE, slots};
