/* The group handshake, version 1. The other side is foreign code, so the wire
 * format is fixed: these blocking collectives, on the caller's own communicator.
 * Cost: for each group, one reduction, two broadcasts and a split. */
#include "base/checks.h"
#include "base/error.h"
#include "base/handles.h"
#include "base/private_comm.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { VERSION = 1 };

typedef struct {
    MPI_Comm comm;
    int rank, size;
    const char *const *names;
    MPI_Comm *groups;
    int count;
} handshake;

static int first_without_group(const handshake *shake)
{
    int i = 0;
    while (i < shake->count && shake->groups[i] != MPI_COMM_NULL)
        i++;
    return i;
}

static bool is_named(const char *own, const char *name, int length)
{
    return strlen(own) == (size_t)length && memcmp(own, name, (size_t)length) == 0;
}

static int split(handshake *shake, const char *name, int length)
{
    int colour = MPI_UNDEFINED;
    for (int i = 0; i < shake->count; i++)
        if (shake->groups[i] == MPI_COMM_NULL && is_named(shake->names[i], name, length))
            colour = 0;
    MPI_Comm group;
    DPM_TRY(DPM_MPI(MPI_Comm_split(shake->comm, colour, shake->rank, &group)));
    for (int i = 0; i < shake->count && colour == 0; i++)
        if (is_named(shake->names[i], name, length))
            shake->groups[i] = group;
    return DPM_OK;
}

static int form_group(handshake *shake, int announcer)
{
    int next = first_without_group(shake);
    bool announces = shake->rank == announcer && next < shake->count;
    int length = announces ? (int)strlen(shake->names[next]) : 0;
    DPM_TRY(DPM_MPI(MPI_Bcast(&length, 1, MPI_INT, announcer, shake->comm)));
    if (length < 0)
        return dpm_fail(DPM_ERR_USAGE, "in the handshake, rank %d announced a name of %d bytes",
                        announcer, length);
    char *name = calloc((size_t)length + 1, 1);
    if (!name)
        return dpm_no_memory();
    if (announces)
        memcpy(name, shake->names[next], (size_t)length);
    int status = DPM_MPI(MPI_Bcast(name, length, MPI_CHAR, announcer, shake->comm));
    if (status == DPM_OK)
        status = split(shake, name, length);
    free(name);
    return status;
}

static int take_part(handshake *shake)
{
    int version = VERSION, lowest = 0;
    DPM_TRY(DPM_MPI(MPI_Allreduce(&version, &lowest, 1, MPI_INT, MPI_MIN, shake->comm)));
    if (lowest != VERSION)
        return dpm_fail(DPM_ERR_USAGE,
                        "a peer speaks version %d of the handshake, but dpm speaks %d", lowest,
                        VERSION);
    for (;;) {
        int bid = first_without_group(shake) < shake->count ? shake->rank : shake->size;
        DPM_TRY(DPM_MPI(MPI_Allreduce(&bid, &lowest, 1, MPI_INT, MPI_MIN, shake->comm)));
        if (lowest == shake->size)
            return DPM_OK;
        if (lowest < 0 || lowest > shake->size)
            return dpm_fail(DPM_ERR_USAGE, "in the handshake, a peer claimed to be rank %d",
                            lowest);
        DPM_TRY(form_group(shake, lowest));
    }
}

static bool are_valid(const char *const *names, int count, const void *groups)
{
    bool valid = count == 0 || (count > 0 && names && groups);
    for (int i = 0; valid && i < count; i++)
        valid = names[i] && strlen(names[i]) <= INT_MAX;
    return valid;
}

int dpm_handshake(MPI_Comm comm, const char *const *names, int count, MPI_Comm *groups)
{
    for (int i = 0; groups && i < count; i++)
        groups[i] = MPI_COMM_NULL;
    DPM_TRY(dpm_require_intracomm(comm));
    bool valid = are_valid(names, count, groups);
    handshake shake = {.comm = comm, .names = names, .groups = groups, .count = valid ? count : 0};
    MPI_Comm_rank(comm, &shake.rank);
    MPI_Comm_size(comm, &shake.size);
    int status = take_part(&shake);
    for (int i = 0; status != DPM_OK && groups && i < shake.count; i++) {
        for (int later = i + 1; later < count; later++)
            if (groups[later] == groups[i])
                groups[later] = MPI_COMM_NULL;
        dpm_free_comm(&groups[i]);
    }
    if (status == DPM_OK && !valid)
        return dpm_fail(DPM_ERR_ARGUMENT,
                        "rank %d gave no list of %d names, so it took part in "
                        "the handshake with none",
                        shake.rank, count);
    return status;
}

int dpm_handshake_fortran(dpm_fint comm, const char *const *names, int count, dpm_fint *groups)
{
    DPM_TRY(dpm_require_mpi());
    MPI_Comm *made = groups && count > 0 ? calloc((size_t)count, sizeof(MPI_Comm)) : NULL;
    int status = dpm_handshake(dpm_comm_from_handle(comm), names, count, made);
    for (int i = 0; groups && i < count; i++)
        groups[i] = dpm_comm_to_handle(made ? made[i] : MPI_COMM_NULL);
    free(made);
    return status;
}
