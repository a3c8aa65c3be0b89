#include "bell.h"

#include <poll.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

static const socklen_t name_offset = offsetof(struct sockaddr_un, sun_path) + 1;

void dpm_bell_open(dpm_bell *bell)
{
    *bell = (dpm_bell){.socket = -1};
#ifdef __linux__
    /* Binding to no name makes Linux choose an unused abstract one. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t length = sizeof address;
    bell->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (bell->socket < 0 || bind(bell->socket, (void *)&address, sizeof address.sun_family) ||
        getsockname(bell->socket, (void *)&address, &length) ||
        length - name_offset >= sizeof bell->address.name)
        dpm_bell_close(bell);
    else
        memcpy(bell->address.name, address.sun_path + 1, length - name_offset);
#endif
}

void dpm_bell_close(dpm_bell *bell)
{
    if (bell->socket >= 0)
        close(bell->socket);
    bell->socket = -1;
}

void dpm_bell_ring(const dpm_bell *own, const dpm_bell_address *other)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(other->name);
    if (own->socket < 0 || length == 0)
        return;
    memcpy(address.sun_path + 1, other->name, length);
    sendto(own->socket, "", 1, 0, (void *)&address, name_offset + (socklen_t)length);
}

bool dpm_bell_sleep(const dpm_bell *bell, double seconds)
{
    struct timespec span = {.tv_sec = (time_t)seconds};
    span.tv_nsec = (long)((seconds - (double)span.tv_sec) * 1e9);
#ifdef __linux__
    if (bell && bell->socket >= 0) {
        struct pollfd watched = {.fd = bell->socket, .events = POLLIN};
        if (ppoll(&watched, 1, &span, NULL) <= 0)
            return false;
        char ring;
        while (recv(bell->socket, &ring, 1, 0) >= 0) {
        }
        return true;
    }
#endif
    nanosleep(&span, NULL);
    return false;
}
