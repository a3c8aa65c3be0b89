#include "base/wakeup.h"

#include <poll.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

static const socklen_t name_offset = offsetof(struct sockaddr_un, sun_path) + 1;

void dpm_wakeup_open(dpm_wakeup *wakeup)
{
    *wakeup = (dpm_wakeup){.socket = -1};
#ifdef __linux__
    /* Binding to no name makes Linux choose an unused abstract one. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t length = sizeof address;
    wakeup->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (wakeup->socket < 0 || bind(wakeup->socket, (void *)&address, sizeof address.sun_family) ||
        getsockname(wakeup->socket, (void *)&address, &length) ||
        length - name_offset >= sizeof wakeup->address.name)
        dpm_wakeup_close(wakeup);
    else
        memcpy(wakeup->address.name, address.sun_path + 1, length - name_offset);
#endif
}

void dpm_wakeup_close(dpm_wakeup *wakeup)
{
    if (wakeup->socket >= 0)
        close(wakeup->socket);
    wakeup->socket = -1;
}

void dpm_wakeup_send(const dpm_wakeup *own, const dpm_wakeup_address *other)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(other->name);
    if (own->socket < 0 || length == 0)
        return;
    memcpy(address.sun_path + 1, other->name, length);
    sendto(own->socket, "", 1, 0, (void *)&address, name_offset + (socklen_t)length);
}

bool dpm_wakeup_sleep(const dpm_wakeup *wakeup, double seconds)
{
    struct timespec span = {.tv_sec = (time_t)seconds};
    span.tv_nsec = (long)((seconds - (double)span.tv_sec) * 1e9);
#ifdef __linux__
    if (wakeup && wakeup->socket >= 0) {
        struct pollfd watched = {.fd = wakeup->socket, .events = POLLIN};
        if (ppoll(&watched, 1, &span, NULL) <= 0)
            return false;
        char byte;
        while (recv(wakeup->socket, &byte, 1, 0) >= 0) {
        }
        return true;
    }
#endif
    nanosleep(&span, NULL);
    return false;
}
