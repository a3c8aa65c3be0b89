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

/* Each bit of the result depends on all of the number's, and no two numbers share a result. */
static inline uint64_t dpm_mix(uint64_t number)
{
    number = (number ^ number >> 31) * 0x9e3779b97f4a7c15U;
    number = (number ^ number >> 29) * 0xd6e8feb86659fd93U;
    return number ^ number >> 32;
}

#endif
