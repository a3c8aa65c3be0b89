#include "base/command.h"

#include <stdlib.h>
#include <string.h>

char **dpm_copy_command(const char *const *command)
{
    size_t count = 0, bytes = 0;
    while (command[count])
        bytes += strlen(command[count++]) + 1;
    char **copy = (char **)malloc((count + 1) * sizeof *copy + bytes);
    if (!copy)
        return NULL;
    char *text = (char *)(copy + count + 1);
    for (size_t i = 0; i < count; i++) {
        copy[i] = text;
        text = stpcpy(text, command[i]) + 1;
    }
    copy[count] = NULL;
    return copy;
}
