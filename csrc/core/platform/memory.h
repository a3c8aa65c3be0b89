/* Large blocks of memory, and how much more this process can take. */
#ifndef DPM_MEMORY_H
#define DPM_MEMORY_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

/* As malloc, but in huge pages if the block is large: they are several times quicker to touch. */
void *dpm_allocate_large(size_t size);

/* The free bytes, within the limits of any control group, or 0 where the system does not tell.
 * `root` is put before every path. */
int64_t dpm_count_free_bytes(const char *root);
/* Whether dpm may take that much, for what only saves time. */
bool dpm_can_spare(double bytes);

#endif
