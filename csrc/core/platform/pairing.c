#include "platform/pairing.h"

#include "platform/sockets.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NAME_BYTES = 100, ADDRESS_BYTES = 64, PORT_BYTES = 8, MEMFD_CLOEXEC = 1 };

/* Returns false unless both ends have the same address. */
static bool name_connection(int connection, char name[NAME_BYTES])
{
    char addresses[2][ADDRESS_BYTES], ports[2][PORT_BYTES];
    for (int is_peer = 0; is_peer < 2; is_peer++) {
        struct sockaddr_storage end;
        struct sockaddr *any = (struct sockaddr *)&end;
        socklen_t size = sizeof end;
        if ((is_peer ? getpeername(connection, any, &size) : getsockname(connection, any, &size)) ||
            getnameinfo(any, size, addresses[is_peer], ADDRESS_BYTES, ports[is_peer], PORT_BYTES,
                        NI_NUMERICHOST | NI_NUMERICSERV))
            return false;
    }
    int lower = strcmp(ports[0], ports[1]) > 0;
    snprintf(name, NAME_BYTES, "pair-%s-%s-%s", addresses[0], ports[lower], ports[!lower]);
    return strcmp(addresses[0], addresses[1]) == 0;
}

static bool identify_peer(dpm_pairing *pairing)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(pairing->caller, SOL_SOCKET, SO_PEERCRED, &peer, &size) || peer.uid != geteuid())
        return false;
    pairing->peer = peer.pid;
    return true;
}

static void close_if_open(int *descriptor)
{
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

static bool map(int memory, void *place, size_t bytes)
{
    return mmap(place, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory, 0) == place;
}

/* Send the descriptor, or receive one if it is -1. */
static ssize_t pass_descriptor(int socket, int *descriptor)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = CMSG_LEN(sizeof(int))};
    struct cmsghdr *header = (struct cmsghdr *)control;
    if (*descriptor >= 0) {
        header->cmsg_len = CMSG_LEN(sizeof(int));
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(header), descriptor, sizeof(int));
        return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
    ssize_t length = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (length > 0 && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(int)))
        memcpy(descriptor, CMSG_DATA(header), sizeof(int));
    return length;
}

static bool offer_memory(dpm_pairing *pairing, const char *name, void *place, size_t bytes)
{
    pairing->caller = dpm_connect_nearby(name, false);
    if (pairing->caller < 0) /* the first may be about to listen */
        return false;
    int memory = (int)syscall(SYS_memfd_create, "dpm-rings", MEMFD_CLOEXEC);
    bool is_shared = memory >= 0 && identify_peer(pairing) &&
                     ftruncate(memory, (off_t)bytes) == 0 && map(memory, place, bytes) &&
                     pass_descriptor(pairing->caller, &memory) > 0;
    close_if_open(&memory);
    dpm_end_pairing(pairing);
    return is_shared;
}

static bool accept_memory(dpm_pairing *pairing, void *place, size_t bytes)
{
    int memory = -1;
    if (pairing->caller < 0)
        pairing->caller = accept4(pairing->listener, NULL, NULL, SOCK_CLOEXEC);
    if (pairing->caller >= 0 && !identify_peer(pairing))
        close_if_open(&pairing->caller);
    if (pairing->caller < 0 || (pass_descriptor(pairing->caller, &memory) < 0 && errno == EAGAIN))
        return false;
    /* Another version of dpm may lay its rings out differently. */
    bool is_shared =
        memory >= 0 && lseek(memory, 0, SEEK_END) == (off_t)bytes && map(memory, place, bytes);
    close_if_open(&memory);
    dpm_end_pairing(pairing);
    return is_shared;
}

bool dpm_advance_pairing(dpm_pairing *pairing, int connection, void *place, size_t bytes)
{
    char name[NAME_BYTES];
    if (pairing->listener >= 0)
        return accept_memory(pairing, place, bytes);
    if (pairing->is_over || !name_connection(connection, name)) {
        dpm_end_pairing(pairing);
        return false;
    }
    if (!pairing->is_second) {
        pairing->listener = dpm_listen_nearby(name);
        if (pairing->listener >= 0) {
            fcntl(pairing->listener, F_SETFL, O_NONBLOCK);
            return false;
        }
        pairing->is_second = errno == EADDRINUSE;
    }
    return pairing->is_second && offer_memory(pairing, name, place, bytes);
}

void dpm_end_pairing(dpm_pairing *pairing)
{
    close_if_open(&pairing->listener);
    close_if_open(&pairing->caller);
    pairing->is_over = true;
}
