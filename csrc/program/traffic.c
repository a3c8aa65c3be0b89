/* The program's messages that are under way, which a change would lose: those that wait to be
 * received on the entry's communicator or on one made from it, and receives and collectives that
 * have been started there and not completed. interposed.c reports the calls. */
#include "program.h"

#include <stdatomic.h>

/* Further ones go unnoticed. */
enum { MOST_COMMS = 64, MOST_REQUESTS = 64 };

static MPI_Comm comms[MOST_COMMS];
static struct {
    intptr_t handle; /* as the caller's language has it */
    const char *call;
    const void *place; /* of the handle, during a call that may complete it */
} requests[MOST_REQUESTS];
static int comm_count, keyval = MPI_KEYVAL_INVALID;
static atomic_int request_count;
static atomic_flag is_locked = ATOMIC_FLAG_INIT; /* any thread may complete or free */

static void lock(void)
{
    while (atomic_flag_test_and_set_explicit(&is_locked, memory_order_acquire)) {
    }
}

static void unlock(void)
{
    atomic_flag_clear_explicit(&is_locked, memory_order_release);
}

static int find_comm(MPI_Comm comm)
{
    int index = 0;
    while (index < comm_count && comms[index] != comm)
        index++;
    return index;
}

static int forget_comm(MPI_Comm comm, int key, void *value, void *extra)
{
    (void)key, (void)value, (void)extra;
    lock();
    int index = find_comm(comm);
    if (index < comm_count)
        comms[index] = comms[--comm_count];
    unlock();
    if (dpm_program.is_computing && comm == dpm_job_comm(dpm_program.job))
        dpm_job_take_comm(dpm_program.job); /* the program has freed it, so dpm must not */
    return MPI_SUCCESS;
}

static void follow(MPI_Comm comm)
{
    if (comm == MPI_COMM_NULL || comm_count == MOST_COMMS || find_comm(comm) < comm_count)
        return;
    void *value;
    int is_set = 0; /* setting it again would call forget_comm */
    MPI_Comm_get_attr(comm, keyval, (void *)&value, &is_set);
    if (!is_set)
        MPI_Comm_set_attr(comm, keyval, NULL);
    lock();
    comms[comm_count++] = comm;
    unlock();
}

void dpm_follow_traffic(MPI_Comm comm)
{
    if (keyval == MPI_KEYVAL_INVALID)
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, forget_comm, &keyval, NULL);
    comm_count = request_count = 0;
    follow(comm);
}

static bool is_followed(const void *argument, bool is_fortran)
{
    if (!dpm_is_in_programs_code)
        return false;
    return find_comm(is_fortran ? dpm_comm_from_handle(*(const int *)argument)
                                : dpm_comm_in(argument)) < comm_count;
}

void dpm_note_new_comm(const void *parent, const void *made, bool is_fortran)
{
    if (is_followed(parent, is_fortran))
        follow(is_fortran ? dpm_comm_from_handle(*(const int *)made) : *(const MPI_Comm *)made);
}

static intptr_t request_at(const void *place, bool is_fortran)
{
    return is_fortran ? *(const int *)place : (intptr_t)*(const MPI_Request *)place;
}

void dpm_note_request(const char *call, const void *comm, const void *place, bool is_fortran)
{
    if (request_count == MOST_REQUESTS || !is_followed(comm, is_fortran))
        return;
    lock();
    requests[request_count].handle = request_at(place, is_fortran);
    requests[request_count].call = call;
    requests[request_count].place = NULL;
    atomic_store_explicit(&request_count, request_count + 1, memory_order_relaxed);
    unlock();
}

bool dpm_mark_requests(const void *list, int count, bool is_fortran)
{
    size_t stride = is_fortran ? sizeof(int) : sizeof(MPI_Request);
    bool has_any = false;
    if (request_count == 0)
        return false;
    lock();
    for (int i = 0; i < request_count; i++) {
        for (int j = 0; j < count && !requests[i].place; j++) {
            const char *place = (const char *)list + (size_t)j * stride;
            if (request_at(place, is_fortran) == requests[i].handle) {
                requests[i].place = place;
                has_any = true;
            }
        }
    }
    unlock();
    return has_any;
}

void dpm_drop_completed(const void *list, int count, bool is_fortran)
{
    const char *start = list;
    const char *end = start + (size_t)count * (is_fortran ? sizeof(int) : sizeof(MPI_Request));
    lock();
    int left = request_count;
    for (int i = left - 1; i >= 0; i--) {
        const char *place = requests[i].place;
        if (!place || place < start || place >= end)
            continue;
        requests[i].place = NULL;
        if (request_at(place, is_fortran) != requests[i].handle)
            requests[i] = requests[--left];
    }
    atomic_store_explicit(&request_count, left, memory_order_relaxed);
    unlock();
}

int dpm_require_no_traffic(void)
{
    if (request_count > 0)
        return dpm_fail(DPM_ERR_USAGE,
                        "an %s is under way before step %" PRId64 ", and a change would lose its "
                        "result. Wait for it within the step that starts it",
                        requests[0].call, dpm_program.run.step);
    for (int i = 0; i < comm_count; i++) {
        MPI_Status first;
        int has_stray = 0;
        for (int look = 0; look < 2 && !has_stray; look++) /* the first may only take it in */
            MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comms[i], &has_stray, &first);
        if (has_stray)
            return dpm_fail(DPM_ERR_USAGE,
                            "a message from rank %d with tag %d is under way before step %" PRId64
                            ", and a change would lose it. Receive messages within their step",
                            first.MPI_SOURCE, first.MPI_TAG, dpm_program.run.step);
    }
    return DPM_OK;
}
