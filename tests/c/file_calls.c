/* Preloaded into a job, it shows a test each file and socket call that dpm's core makes, and lets
 * the test fail it. See tests/file_calls.py. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

int (*file_call_hook)(const char *call, const char *path); /* returns 0 or an errno */

static bool fails(const void *caller, const char *call, const char *path)
{
    Dl_info found;
    if (!file_call_hook || !dladdr(caller, &found) || !strstr(found.dli_fname, "/dpm/_core."))
        return false;
    int error = file_call_hook(call, path);
    errno = error;
    return error != 0;
}

#define FAILS(call, path) fails(__builtin_return_address(0), call, path)
#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return FAILS(flags & O_CREAT ? "create" : "open", path) ? -1 : REAL(open)(path, flags, mode);
}

int fcntl(int descriptor, int command, ...)
{
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    bool is_refused = command == F_OFD_SETLK && FAILS("lock", "");
    return is_refused ? -1 : REAL(fcntl)(descriptor, command, argument);
}

FILE *fopen(const char *path, const char *mode)
{
    return FAILS("open", path) ? NULL : REAL(fopen)(path, mode);
}

int rename(const char *from, const char *to)
{
    return FAILS("rename", from) ? -1 : REAL(rename)(from, to);
}

int unlink(const char *path)
{
    return FAILS("remove", path) ? -1 : REAL(unlink)(path);
}

int rmdir(const char *path)
{
    return FAILS("remove", path) ? -1 : REAL(rmdir)(path);
}

int mkdir(const char *path, mode_t mode)
{
    return FAILS("mkdir", path) ? -1 : REAL(mkdir)(path, mode);
}

ssize_t send(int socket, const void *data, size_t size, int flags)
{
    return FAILS("send", "") ? -1 : REAL(send)(socket, data, size, flags);
}
