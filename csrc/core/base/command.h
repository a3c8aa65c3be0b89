/* Commands: a program and its arguments, as a list of strings that ends with NULL. */
#ifndef DPM_COMMAND_H
#define DPM_COMMAND_H

/* Copy a command into one allocation, which the caller frees. NULL means no memory. */
char **dpm_copy_command(const char *const *command);

#endif
