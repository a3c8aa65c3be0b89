/* Diverting the calls that a loaded library makes to others, by overwriting its table of imports.
 * Exporting a function of the same name would work only if dpm were loaded first, and would catch
 * the calls of every library. */
#ifndef DPM_IMPORTS_H
#define DPM_IMPORTS_H

#include <stdbool.h>

typedef void dpm_function(void);

/* Both act on the libraries whose path has `library` in it. The first tells whether one of them
 * imports `name`, and nobody has diverted that yet. */
bool dpm_can_divert(const char *library, const char *name);
bool dpm_divert(const char *library, const char *name, dpm_function *replacement);

#endif
