#include "platform/memory.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE_BYTES = 1 << 21 };
static const double most_share = 0.5;

void *dpm_allocate_large(size_t size)
{
    void *block = NULL;
    if (size < 2 * (size_t)HUGE_PAGE_BYTES)
        return malloc(size ? size : 1);
    if (posix_memalign(&block, HUGE_PAGE_BYTES, size) != 0)
        return NULL;
    madvise(block, size, MADV_HUGEPAGE);
    return block;
}

static FILE *open_in(const char *folder, const char *name)
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "re");
}

/* The number after `label` at the start of a line, or -1. */
static int64_t read_number(const char *folder, const char *name, const char *label)
{
    FILE *file = open_in(folder, name);
    int64_t number = -1;
    for (char line[256], *end; file && number < 0 && fgets(line, sizeof line, file);) {
        char *start = line + strlen(label);
        if (strncmp(line, label, strlen(label)) == 0)
            number = strtoll(start, &end, 10), number = end == start ? -1 : number;
    }
    if (file)
        fclose(file);
    return number;
}

typedef struct {
    const char *controllers; /* as a line of /proc/self/cgroup has them */
    const char *mount, *limit, *used, *cached;
} cgroup_version;

static const cgroup_version versions[] = {
    {"::", "", "memory.max", "memory.current", "inactive_file "},
    {":memory:", "/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_inactive_file "},
};

/* A scheduler may limit the group, or any above it. */
static int64_t limit_by_group(const char *root, const cgroup_version *version, char *group,
                              int64_t bytes)
{
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        char folder[PATH_MAX];
        *end = '\0';
        snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s%s", root, version->mount, group);
        int64_t limit = read_number(folder, version->limit, "");
        int64_t used = read_number(folder, version->used, "");
        int64_t cached = read_number(folder, "memory.stat", version->cached);
        if (limit >= 0 && used >= 0 && cached >= 0 && limit - used < bytes - cached)
            bytes = limit - used + cached;
    }
    return bytes;
}

int64_t dpm_count_free_bytes(const char *root)
{
    int64_t bytes = 1024 * read_number(root, "proc/meminfo", "MemAvailable:");
    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups)
        return 0;
    for (char line[PATH_MAX / 2]; fgets(line, sizeof line, groups);) {
        char *rest = line + strcspn(line, ":");
        for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
            size_t length = strlen(versions[i].controllers);
            if (strncmp(rest, versions[i].controllers, length) == 0)
                bytes = limit_by_group(root, &versions[i], rest + length, bytes);
        }
    }
    fclose(groups);
    return bytes > 0 ? bytes : 0;
}

bool dpm_can_spare(double bytes)
{
    return bytes <= (double)dpm_count_free_bytes("") * most_share;
}
