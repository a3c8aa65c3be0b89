#include "platform/pages.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The kernel's interface, which the headers of a build may be too old to have. See
 * ioctl_userfaultfd(2) and ioctl_pagemap_scan(2). */
typedef struct {
    uint64_t start, bytes;
} page_range;

typedef struct {
    uint64_t size, flags, start, end, walk_end, found, found_count, most_pages;
    uint64_t inverted, required, any_of, reported;
} scan_request;

enum { FAULTS = 0xAA, USER_MODE_ONLY = 1, REGISTER_FOR_WRITES = 2, PROTECT = 1 };
enum { WITH_UNTOUCHED_PAGES = 1 << 13, WITHOUT_HANDLER = 1 << 15 };
enum { FAIL_IF_UNWATCHED = 2, IS_WRITTEN = 2 };

#define CHOOSE_FEATURES _IOWR(FAULTS, 0x3F, uint64_t[3])
#define REGISTER _IOWR(FAULTS, 0, uint64_t[4])
#define UNREGISTER _IOR(FAULTS, 1, page_range)
#define WRITE_PROTECT _IOWR(FAULTS, 6, uint64_t[3])
#define SCAN _IOWR('f', 16, scan_request)

static int faults = -1, page_map = -1;
static pid_t opener; /* in a fork, the descriptors still stand for the parent's memory */

static bool is_available(void)
{
    if (opener != getpid()) {
        opener = getpid();
        page_map = -1;
        faults = (int)syscall(SYS_userfaultfd, O_CLOEXEC | USER_MODE_ONLY);
        uint64_t features[3] = {FAULTS, WITH_UNTOUCHED_PAGES | WITHOUT_HANDLER};
        if (faults >= 0 && ioctl(faults, CHOOSE_FEATURES, features) == 0)
            page_map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
        if (faults >= 0 && page_map < 0)
            close(faults);
    }
    return page_map >= 0;
}

bool dpm_watch_pages(uintptr_t start, size_t bytes)
{
    uint64_t registration[4] = {start, bytes, REGISTER_FOR_WRITES};
    uint64_t protection[3] = {start, bytes, PROTECT};
    return is_available() && ioctl(faults, REGISTER, registration) == 0 &&
           ioctl(faults, WRITE_PROTECT, protection) == 0;
}

bool dpm_are_pages_unwritten(uintptr_t start, size_t bytes)
{
    uint64_t first_written[3];
    scan_request request = {.size = sizeof request,
                            .flags = FAIL_IF_UNWATCHED,
                            .start = start,
                            .end = start + bytes,
                            .found = (uintptr_t)first_written,
                            .found_count = 1,
                            .required = IS_WRITTEN,
                            .reported = IS_WRITTEN};
    return is_available() && ioctl(page_map, SCAN, &request) == 0;
}

bool dpm_release_pages(uintptr_t start, size_t bytes)
{
    return is_available() && ioctl(faults, UNREGISTER, &(page_range){start, bytes}) == 0;
}
