/* Dealing out a number of things evenly. */
#include "dpm.h"

dpm_range dpm_block(int64_t length, int size, int rank)
{
    if (length < 0 || rank < 0 || rank >= size)
        return (dpm_range){0, 0};
    int64_t each = length / size, longer = length % size;
    int64_t start = rank * each + (rank < longer ? rank : longer);
    return (dpm_range){start, start + each + (rank < longer)};
}
