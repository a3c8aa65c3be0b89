#include "base/error.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[DPM_MESSAGE_BYTES];

const char *dpm_error_message(void)
{
    return message;
}

void dpm_set_message(const char *format, ...)
{
    char text[DPM_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(message, text, strlen(text) + 1);
}

bool dpm_note_mpi_error(int result, const char *call)
{
    char text[MPI_MAX_ERROR_STRING] = "unknown error";
    int length = 0;
    MPI_Error_string(result, text, &length);
    dpm_set_message("%.*s failed: %s", (int)strcspn(call, "("), call, text);
#ifdef MPI_ERR_PROC_FAILED
    return result == MPI_ERR_PROC_FAILED || result == MPI_ERR_PROC_FAILED_PENDING ||
           result == MPI_ERR_REVOKED;
#else
    return false;
#endif
}

int dpm_share_error_of(MPI_Comm comm, int rank, int status)
{
    int head[2] = {status, (int)strlen(message) + 1};
    DPM_TRY(DPM_MPI(MPI_Bcast(head, 2, MPI_INT, rank, comm)));
    DPM_TRY(DPM_MPI(MPI_Bcast(message, head[1], MPI_CHAR, rank, comm)));
    return head[0];
}

int dpm_share_error(MPI_Comm comm, int status)
{
    int first = INT_MAX;
    if (status != DPM_OK)
        MPI_Comm_rank(comm, &first);
    DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, comm)));
    return first == INT_MAX ? DPM_OK : dpm_share_error_of(comm, first, status);
}

static void (*speaker)(const char *text);

void dpm_set_speaker(void (*speak)(const char *text))
{
    speaker = speak;
}

void dpm_say(const char *format, ...)
{
    char text[DPM_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (speaker)
        speaker(text);
    else
        fprintf(stderr, "dpm: %s\n", text);
}
