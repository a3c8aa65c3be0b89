/* Checking that ranks pass the same sizes, where they take no vote. */
#ifndef DPM_ALIKE_H
#define DPM_ALIKE_H

#include "dpm.h"

enum { DPM_MOST_ALIKE = 5 };

/* Unused arguments come last, and have no name. */
typedef struct {
    const char *call;
    struct {
        const char *name;
        uint64_t value;
    } arguments[DPM_MOST_ALIKE];
} dpm_signature;

/* As dpm_share_error, and in the same single reduction: DPM_ERR_USAGE if the ranks make different
 * calls, and DPM_ERR_ARGUMENT if an argument differs. Collective. */
int dpm_require_alike(MPI_Comm comm, int problem, const dpm_signature *signature);

#endif
