#ifndef DPM_HASH_H
#define DPM_HASH_H

#include <stddef.h>
#include <stdint.h>

/* FNV-1a, going on from `hash`. */
static inline uint64_t dpm_hash(const void *data, size_t size, uint64_t hash)
{
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const unsigned char *)data)[i]) * 0x100000001b3U;
    return hash;
}

#endif
