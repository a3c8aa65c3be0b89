/* Error codes with a message per thread. */
#ifndef DPM_ERROR_H
#define DPM_ERROR_H

#include "dpm.h"

#include <stdbool.h>

enum { DPM_MESSAGE_BYTES = 8192 }; /* room for a newcomer's traceback */

/* Codes beside those of dpm.h. */
enum {
    DPM_ERR_IO = 32,   /* a file or a socket has failed; the job is intact */
    DPM_ERR_DAMAGED,   /* a file is not as it was written */
    DPM_ERR_UNREADABLE /* a file could not be read, which says nothing of its content */
};

/* Write a line of dpm's own to standard error, or have a binding do so. */
void dpm_say(const char *format, ...) __attribute__((format(printf, 1, 2)));
void dpm_set_speaker(void (*speak)(const char *text));

/* Set this thread's message. The arguments may include the old message. */
void dpm_set_message(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define dpm_fail(code, ...) (dpm_set_message(__VA_ARGS__), (code))
#define dpm_no_memory() dpm_fail(DPM_ERR_MEMORY, "out of memory in %s", __func__)

/* Turn the result of the MPI call spelled `call` into a dpm code. */
bool dpm_note_mpi_error(int result, const char *call); /* whether a death caused it */
static inline int dpm_check_mpi(int result, const char *call)
{
    if (result == MPI_SUCCESS)
        return DPM_OK;
    return dpm_note_mpi_error(result, call) ? DPM_ERR_LOST : DPM_ERR_MPI;
}
#define DPM_MPI(call) dpm_check_mpi((call), #call)

/* Return on an error. Only for functions that hold nothing at that point. */
#define DPM_TRY(expression)                                                                        \
    do {                                                                                           \
        int tried = (expression);                                                                  \
        if (tried != DPM_OK)                                                                       \
            return tried;                                                                          \
    } while (0)

/* Give every rank the status and message of the lowest rank that has an error.
 * Collective. */
int dpm_share_error(MPI_Comm comm, int status);

/* The same when all know that rank already. */
int dpm_share_error_of(MPI_Comm comm, int rank, int status);

#endif
