/* The hosts that a job may use: those in DPM_HOSTS, and those of its launch processes. Open MPI
 * can kill a job that spawns on a host where its launcher has no daemon, so the table never
 * grows. A list of hosts is text, as in "a:4,b,b". */
#include "base/hash.h"
#include "pool/table.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MOST_SLOTS = 1 << 20 };

/* Read the entry at *list, and step past it. */
static int read_entry(const char **list, dpm_host *host)
{
    const char *entry = *list;
    size_t length = strcspn(entry, ","), name_length = strcspn(entry, ":,");
    char *end = NULL;
    long slots = name_length < length ? strtol(entry + name_length + 1, &end, 10) : 1;
    if (name_length == 0 || name_length >= sizeof host->name || (end && end != entry + length) ||
        slots < 1 || slots > MOST_SLOTS)
        return dpm_fail(DPM_ERR_ARGUMENT,
                        "a host is a name, or a name and its slots as in node:4, not '%.*s'",
                        (int)length, entry);
    *host = (dpm_host){.slots = (int)slots};
    memcpy(host->name, entry, name_length);
    *list += length + (entry[length] == ',');
    return DPM_OK;
}

/* "node" is also "node.example.org". */
static bool is_same_name(const char *a, const char *b)
{
    size_t length = strlen(a) < strlen(b) ? strlen(a) : strlen(b);
    return strncasecmp(a, b, length) == 0 &&
           (a[length] == b[length] ||
            (!memchr(a, '.', length) && (a[length] == '.' || b[length] == '.')));
}

/* As _LOOPBACK in host_lists.py. A list cannot hold an IPv6 address, because of its colons. */
static bool is_loopback(const char *name)
{
    static const char *const names[] = {"localhost.localdomain", "localhost4.localdomain4",
                                        "localhost6.localdomain6", "ip6-localhost", "ip6-loopback"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (strlen(name) <= strlen(names[i]) && is_same_name(name, names[i]))
            return true;
    struct in_addr address;
    return inet_aton(name, &address) && ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

/* A hash table that holds each host under its whole name, and under the part before a dot. */
typedef struct {
    int site;
    size_t key_length; /* 0 in a free cell */
} index_cell;

typedef struct {
    index_cell *cells;
    size_t count;
} host_index;

static index_cell *find_cell(const dpm_table *table, host_index index, const char *key,
                             size_t length)
{
    char lower[DPM_HOST_BYTES];
    for (size_t i = 0; i < length; i++)
        lower[i] = (char)tolower((unsigned char)key[i]);
    for (size_t at = dpm_hash(lower, length, 0) % index.count;; at = (at + 1) % index.count) {
        index_cell *cell = &index.cells[at];
        if (!cell->key_length || (cell->key_length == length &&
                                  strncasecmp(table->hosts[cell->site].name, key, length) == 0))
            return cell;
    }
}

static void index_site(const dpm_table *table, host_index index, int site)
{
    const char *name = table->hosts[site].name;
    size_t whole = strlen(name), part = strcspn(name, ".");
    *find_cell(table, index, name, whole) = (index_cell){site, whole};
    *find_cell(table, index, name, part) = (index_cell){site, part};
}

/* With room for that many more hosts. The caller frees its cells. */
static int make_index(const dpm_table *table, size_t more, host_index *index)
{
    index->count = 4 * ((size_t)table->host_count + more) + 1;
    index->cells = calloc(index->count, sizeof *index->cells);
    if (!index->cells)
        return dpm_no_memory();
    for (int site = 0; site < table->host_count; site++)
        index_site(table, *index, site);
    return DPM_OK;
}

static int find_listed(const dpm_table *table, host_index index, const char *name)
{
    const index_cell *cell = find_cell(table, index, name, strlen(name));
    if (!cell->key_length)
        cell = find_cell(table, index, name, strcspn(name, "."));
    return cell->key_length && is_same_name(table->hosts[cell->site].name, name) ? cell->site : -1;
}

static int append(dpm_table *table, host_index index, dpm_host host)
{
    dpm_host *hosts = realloc(table->hosts, (size_t)(table->host_count + 1) * sizeof *hosts);
    if (!hosts)
        return dpm_no_memory();
    table->hosts = hosts;
    hosts[table->host_count++] = host;
    index_site(table, index, table->host_count - 1);
    return DPM_OK;
}

static int add_entry(dpm_table *table, host_index index, const char **list, const char *own_host)
{
    dpm_host host;
    if (read_entry(list, &host) != DPM_OK)
        return dpm_fail(DPM_ERR_ARGUMENT, "in DPM_HOSTS, %s", dpm_error_message());
    if (is_loopback(host.name))
        snprintf(host.name, sizeof host.name, "%s", own_host);
    int site = find_listed(table, index, host.name);
    if (site < 0)
        return append(table, index, host);
    int slots = table->hosts[site].slots + host.slots;
    table->hosts[site].slots = slots < MOST_SLOTS ? slots : MOST_SLOTS;
    return DPM_OK;
}

int dpm_add_listed_hosts(dpm_table *table, const char *list, const char *own_host)
{
    host_index index;
    int status = make_index(table, strlen(list) / 2 + 1, &index);
    while (status == DPM_OK && *list)
        status = add_entry(table, index, &list, own_host);
    free(index.cells);
    return status;
}

/* Only an address of this host can be bound. */
static bool is_own_address(const char *name)
{
    struct addrinfo *found = NULL, hints = {.ai_socktype = SOCK_DGRAM};
    if (getaddrinfo(name, NULL, &hints, &found) != 0)
        return false;
    int probe = socket(found->ai_family, SOCK_DGRAM, 0);
    bool is_own = probe >= 0 && bind(probe, found->ai_addr, found->ai_addrlen) == 0;
    if (probe >= 0)
        close(probe);
    freeaddrinfo(found);
    return is_own;
}

int dpm_find_own_site(const dpm_table *table, const char *own_host)
{
    for (int site = table->host_count - 1; site >= 0; site--)
        if (is_same_name(table->hosts[site].name, own_host))
            return site;
    int own = -1;
    for (int site = 0; own < 0 && site < table->host_count; site++)
        if (is_own_address(table->hosts[site].name))
            own = site;
    return own;
}

static int add_launch_hosts(dpm_table *table, host_index index)
{
    for (int i = 0; i < table->process_count; i++) {
        dpm_process *process = &table->processes[i];
        if (process->site < 0)
            process->site = find_listed(table, index, process->host);
        if (process->site < 0) {
            dpm_host host = {0};
            memcpy(host.name, process->host, sizeof process->host);
            process->site = table->host_count;
            DPM_TRY(append(table, index, host));
        }
        dpm_host *host = &table->hosts[process->site];
        if (++host->planned > host->slots)
            host->slots = host->planned;
        table->launch_spans_hosts |= process->site != table->processes[DPM_OWNER].site;
    }
    return DPM_OK;
}

int dpm_add_launch_hosts(dpm_table *table)
{
    host_index index;
    DPM_TRY(make_index(table, (size_t)table->process_count, &index));
    int status = add_launch_hosts(table, index);
    free(index.cells);
    return status;
}

/* By its listed name, or by the one that its processes know it by. */
static int find_site(const dpm_table *table, host_index index, const char *name)
{
    int site = find_listed(table, index, name);
    for (int i = 0; site < 0 && i < table->process_count; i++)
        if (is_same_name(table->processes[i].host, name))
            site = table->processes[i].site;
    return site < 0 && is_loopback(name) ? table->processes[DPM_OWNER].site : site;
}

static int refuse_host(const dpm_table *table, const char *name)
{
    char known[1024] = "";
    for (int site = 0; site < table->host_count; site++) {
        size_t length = strlen(known);
        snprintf(known + length, sizeof known - length, "%s%s", site ? ", " : "",
                 table->hosts[site].name);
    }
    return dpm_fail(DPM_ERR_SPAWN,
                    "the job was not launched with host '%s', and cannot add it while it runs. Its "
                    "hosts are %s",
                    name, known);
}

static int read_slots(const dpm_table *table, host_index index, const char *list, int *slots)
{
    memset(slots, 0, (size_t)table->host_count * sizeof *slots);
    while (*list) {
        dpm_host host;
        DPM_TRY(read_entry(&list, &host));
        int site = find_site(table, index, host.name);
        if (site < 0)
            return refuse_host(table, host.name);
        slots[site] = slots[site] < MOST_SLOTS ? slots[site] + host.slots : MOST_SLOTS;
    }
    return DPM_OK;
}

int dpm_read_slots(const dpm_table *table, const char *list, int *slots)
{
    host_index index;
    DPM_TRY(make_index(table, 0, &index));
    int status = read_slots(table, index, list, slots);
    free(index.cells);
    return status;
}
