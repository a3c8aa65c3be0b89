/* Stand-ins for the calls by which C, C++ and Fortran open files. They show outputs.c what the
 * program's own code opens for writing, and pass each call on. */
#include "program.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>

static bool is_output(int flags)
{
    return dpm_is_in_programs_code && (flags & O_ACCMODE) != O_RDONLY;
}

/* After a death, the rest of a step has only nonsense to write. */
static const char *choose_path(const char *path, int flags)
{
    return is_output(flags) && dpm_program.error == DPM_ERR_LOST ? "/dev/null" : path;
}

static void note(int descriptor, int flags)
{
    int error = errno;
    if (descriptor >= 0 && is_output(flags))
        dpm_note_output(descriptor, flags);
    errno = error;
}

static int flags_of(const char *mode)
{
    if (mode[0] == 'r')
        return strchr(mode, '+') ? O_RDWR : O_RDONLY;
    return O_WRONLY | O_CREAT | (mode[0] == 'a' ? O_APPEND : O_TRUNC);
}

static void *find_next(_Atomic(void *) *known, const char *symbol)
{
    return *known ? *known : (*known = dlsym(RTLD_NEXT, symbol));
}

#define DECLARE(type, symbol, ...)                                                                 \
    __attribute__((weak, visibility("default"))) type stand_in_##symbol(__VA_ARGS__) __asm__(      \
        #symbol);                                                                                  \
    type stand_in_##symbol(__VA_ARGS__)

#define OPEN(symbol)                                                                               \
    DECLARE(int, symbol, const char *path, int flags, ...)                                         \
    {                                                                                              \
        static _Atomic(void *) known;                                                              \
        int (*next)(const char *, int, ...);                                                       \
        *(void **)&next = find_next(&known, #symbol);                                              \
        va_list more;                                                                              \
        va_start(more, flags);                                                                     \
        mode_t mode =                                                                              \
            flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(more, mode_t) : 0;        \
        va_end(more);                                                                              \
        int descriptor = next(choose_path(path, flags), flags, mode);                              \
        note(descriptor, flags);                                                                   \
        return descriptor;                                                                         \
    }

#define FOPEN(symbol)                                                                              \
    DECLARE(FILE *, symbol, const char *path, const char *mode)                                    \
    {                                                                                              \
        static _Atomic(void *) known;                                                              \
        FILE *(*next)(const char *, const char *);                                                 \
        *(void **)&next = find_next(&known, #symbol);                                              \
        FILE *file = next(choose_path(path, flags_of(mode)), mode);                                \
        note(file ? fileno(file) : -1, flags_of(mode));                                            \
        return file;                                                                               \
    }

OPEN(open)
OPEN(open64)
FOPEN(fopen)
FOPEN(fopen64)
