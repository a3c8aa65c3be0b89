/* Asking Linux whether pages of this process have been written to, without reading them.
 *
 * That takes Linux 6.7, and the right to use userfaultfd. Without those, each call returns false.
 * A range must consist of whole pages. One thread at a time may call these. */
#ifndef DPM_PAGES_H
#define DPM_PAGES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

bool dpm_watch_pages(uintptr_t start, size_t bytes);

/* Since dpm_watch_pages. A device's own writes, as by RDMA, are not seen. */
bool dpm_are_pages_unwritten(uintptr_t start, size_t bytes);

bool dpm_release_pages(uintptr_t start, size_t bytes);

#endif
