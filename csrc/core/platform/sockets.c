#include "platform/sockets.h"

#include "base/wait.h"

#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

enum { MOST_ADDRESSES = 32, HEAD_START_MILLISECONDS = 250 };

typedef struct {
    union {
        struct sockaddr any;
        struct sockaddr_un nearby;
        struct sockaddr_in ipv4;
        struct sockaddr_in6 ipv6;
    };
    socklen_t size;
} endpoint;

static int keep_if(bool is_fine, int descriptor)
{
    int error = errno;
    if (!is_fine && descriptor >= 0)
        close(descriptor);
    errno = error;
    return is_fine ? descriptor : -1;
}

static int open_socket(const endpoint *place, int kind)
{
    int made = socket(place->any.sa_family, kind | SOCK_CLOEXEC, 0), error = errno;
    if (made >= 0 && place->any.sa_family != AF_UNIX) { /* those that it accepts inherit these */
        setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        setsockopt(made, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    }
    errno = error;
    return made;
}

static int listen_at(const endpoint *place)
{
    int made = open_socket(place, SOCK_STREAM);
    return keep_if(made >= 0 && bind(made, &place->any, place->size) == 0 &&
                       listen(made, SOMAXCONN) == 0,
                   made);
}

static endpoint name_nearby(const char *name)
{
    endpoint place = {.nearby.sun_family = AF_UNIX, .size = sizeof place.nearby};
    snprintf(place.nearby.sun_path + 1, sizeof place.nearby.sun_path - 1, "dpm-%s", name);
    return place;
}

int dpm_listen_nearby(const char *name)
{
    endpoint place = name_nearby(name);
    return listen_at(&place);
}

int dpm_connect_nearby(const char *name, bool may_wait)
{
    endpoint place = name_nearby(name);
    int made = open_socket(&place, may_wait ? SOCK_STREAM : SOCK_STREAM | SOCK_NONBLOCK);
    return keep_if(made >= 0 && connect(made, &place.any, place.size) == 0, made);
}

static int resolve(const char *name, int port, endpoint *places, int room)
{
    char service[16];
    struct addrinfo *found = NULL;
    int count = 0;
    snprintf(service, sizeof service, "%d", port);
    if (getaddrinfo(name, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found) != 0)
        return 0;
    for (const struct addrinfo *each = found; each && count < room; each = each->ai_next) {
        places[count].size = each->ai_addrlen;
        memcpy(&places[count++].any, each->ai_addr, each->ai_addrlen);
    }
    freeaddrinfo(found);
    return count;
}

/* IPv4 comes first. */
static void list_own_addresses(char addresses[DPM_ADDRESSES_BYTES])
{
    struct ifaddrs *all = NULL;
    size_t length = 0;
    addresses[0] = '\0';
    if (getifaddrs(&all) != 0)
        return;
    for (int pass = 0; pass < 2; pass++) {
        for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
            char text[64];
            if (each->ifa_addr && each->ifa_addr->sa_family == (pass ? AF_INET6 : AF_INET) &&
                getnameinfo(each->ifa_addr, sizeof(struct sockaddr_in6), text, sizeof text, NULL, 0,
                            NI_NUMERICHOST) == 0 &&
                !strchr(text, '%') && strncmp(text, "127.", 4) != 0 && strcmp(text, "::1") != 0 &&
                length + sizeof text < DPM_ADDRESSES_BYTES)
                length += (size_t)sprintf(addresses + length, "%s ", text);
        }
    }
    freeifaddrs(all);
}

/* Find this host's address on the route to that place. */
static bool find_source(const endpoint *place, endpoint *source)
{
    *source = (endpoint){.size = place->size};
    int probe = open_socket(place, SOCK_DGRAM);
    bool has_route = probe >= 0 &&
                     connect(probe, &place->any, place->size) == 0 && /* sends nothing */
                     getsockname(probe, &source->any, &source->size) == 0;
    keep_if(false, probe);
    return has_route;
}

int dpm_listen_towards(const char *peer, int *port, char addresses[DPM_ADDRESSES_BYTES])
{
    bool is_everywhere = strcmp(peer, "all") == 0;
    char own[64] = "";
    endpoint place = {0}, source;
    errno = EADDRNOTAVAIL;
    if (!is_everywhere &&
        !(resolve(peer, 1, &place, 1) && find_source(&place, &source) &&
          getnameinfo(&source.any, source.size, own, sizeof own, NULL, 0, NI_NUMERICHOST) == 0))
        return -1;
    const char *names[] = {is_everywhere ? "::" : own, is_everywhere ? "0.0.0.0" : NULL};
    int made = -1;
    for (int i = 0; i < 2 && made < 0 && names[i]; i++)
        made = resolve(names[i], 0, &place, 1) ? listen_at(&place) : -1;
    if (made < 0 || getsockname(made, &place.any, &place.size) != 0)
        return keep_if(false, made);
    *port = ntohs(place.any.sa_family == AF_INET ? place.ipv4.sin_port : place.ipv6.sin6_port);
    if (is_everywhere)
        list_own_addresses(addresses);
    else
        snprintf(addresses, DPM_ADDRESSES_BYTES, "%s ", own);
    return made;
}

/* Hosts can have an address in common, such as that of a bridge for containers. */
static bool is_own(endpoint place)
{
    *(place.any.sa_family == AF_INET ? &place.ipv4.sin_port : &place.ipv6.sin6_port) = 0;
    endpoint source;
    bool has_route = find_source(&place, &source);
    if (place.any.sa_family != AF_INET)
        return has_route && IN6_ARE_ADDR_EQUAL(&source.ipv6.sin6_addr, &place.ipv6.sin6_addr);
    return ntohl(place.ipv4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET ||
           (has_route && source.ipv4.sin_addr.s_addr == place.ipv4.sin_addr.s_addr);
}

static int list_places(const char *host, const char *addresses, int port, endpoint *places)
{
    int count = host ? resolve(host, port, places, MOST_ADDRESSES) : 0, kept = 0, length;
    for (char word[64]; sscanf(addresses, "%63s%n", word, &length) == 1; addresses += length)
        count += resolve(word, port, places + count, MOST_ADDRESSES - count);
    for (int i = 0; i < count; i++)
        if (!is_own(places[i]))
            places[kept++] = places[i];
    return kept ? kept : count;
}

int dpm_connect_to(const char *host, const char *addresses, int port, double seconds)
{
    endpoint places[MOST_ADDRESSES];
    struct pollfd tries[MOST_ADDRESSES];
    int count = list_places(host, addresses, port, places), begun = 0, pending = 0, made = -1;
    int error = EHOSTUNREACH;
    for (double deadline = dpm_seconds() + seconds; made < 0 && (begun < count || pending);) {
        if (begun < count) {
            const endpoint *place = &places[begun];
            int next = open_socket(place, SOCK_STREAM | SOCK_NONBLOCK);
            next = keep_if(
                next >= 0 && (connect(next, &place->any, place->size) == 0 || errno == EINPROGRESS),
                next);
            tries[begun++] = (struct pollfd){next, POLLOUT, 0};
            pending += next >= 0;
        }
        if (dpm_seconds() > deadline) {
            error = ETIMEDOUT;
            break;
        }
        if (!pending || poll(tries, (nfds_t)begun, HEAD_START_MILLISECONDS) <= 0)
            continue;
        for (struct pollfd *each = tries; each < tries + begun && made < 0; each++) {
            if (each->revents) {
                getsockopt(each->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
                made = keep_if(error == 0, each->fd);
                each->fd = -1;
                pending--;
            }
        }
    }
    for (int i = 0; i < begun; i++)
        keep_if(false, tries[i].fd);
    errno = error;
    return keep_if(made >= 0 && fcntl(made, F_SETFL, 0) == 0, made);
}
