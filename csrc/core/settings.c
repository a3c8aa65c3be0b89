#include "settings.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_SETTINGS = 24, NAME_BYTES = 64 };

typedef struct {
    char name[NAME_BYTES];
    char *assignment; /* NAME=VALUE */
    char *covered;    /* the variable's own value, while the setting is shown */
} setting;

static setting settings[MOST_SETTINGS + 1], path = {.name = "PATH"};
static const char *assignments[MOST_SETTINGS + 2];
static int setting_count, showings;
static char runtime_folder[PATH_MAX];
static _Thread_local bool is_spawning;

static const char *value_of(const setting *one)
{
    return one->assignment + strlen(one->name) + 1;
}

static setting *find(const char *name)
{
    for (int i = 0; i < setting_count; i++)
        if (strcmp(settings[i].name, name) == 0)
            return &settings[i];
    return NULL;
}

static void assign(const char *name, const char *value)
{
    char *assignment = NULL;
    setting *one = find(name);
    if ((!one && setting_count > MOST_SETTINGS) || strlen(name) >= NAME_BYTES ||
        asprintf(&assignment, "%s=%s", name, value) < 0)
        return;
    one = one ? one : &settings[setting_count++];
    snprintf(one->name, sizeof one->name, "%s", name);
    free(one->assignment);
    assignments[one - settings] = one->assignment = assignment;
}

void dpm_add_setting(const char *name, const char *value)
{
    char list[(MOST_SETTINGS + 1) * NAME_BYTES];
    const setting *listed = find(DPM_SETTINGS_LIST);
    if (!find(name)) {
        snprintf(list, sizeof list, "%s%s,", listed ? value_of(listed) : "", name);
        assign(DPM_SETTINGS_LIST, list);
    }
    assign(name, value);
}

void dpm_adopt_settings(void)
{
    char list[MOST_SETTINGS * NAME_BYTES], *rest = NULL;
    const char *inherited = getenv(DPM_SETTINGS_LIST);
    if (!inherited || showings > 0)
        return;
    snprintf(list, sizeof list, "%s", inherited);
    unsetenv(DPM_SETTINGS_LIST);
    for (char *name = strtok_r(list, ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
        const char *value = getenv(name);
        if (value)
            dpm_add_setting(name, value);
        unsetenv(name);
    }
}

const char *dpm_getenv(const char *name)
{
    const setting *one = find(name);
    return one ? value_of(one) : getenv(name);
}

const char *const *dpm_setting_assignments(void)
{
    return assignments;
}

static void show(setting *one)
{
    const char *own = getenv(one->name);
    one->covered = own ? strdup(own) : NULL;
    setenv(one->name, value_of(one), 1);
}

static void hide(setting *one)
{
    if (one->covered)
        setenv(one->name, one->covered, 1);
    else
        unsetenv(one->name);
    free(one->covered);
    one->covered = NULL;
}

static void show_path(void)
{
    char *assignment = NULL;
    const char *own = getenv("PATH");
    if (!runtime_folder[0] || path.assignment ||
        asprintf(&assignment, "PATH=%s:%s", runtime_folder, own ? own : "/usr/bin:/bin") < 0)
        return;
    path.assignment = assignment;
    show(&path);
}

static void hide_path(void)
{
    if (!path.assignment)
        return;
    hide(&path);
    free(path.assignment);
    path.assignment = NULL;
}

void dpm_show_settings(void)
{
    if (showings++ > 0)
        return;
    show_path();
    for (int i = 0; i < setting_count; i++)
        show(&settings[i]);
}

void dpm_hide_settings(void)
{
    if (showings == 0)
        return;
    if (--showings > 0)
        return;
    hide_path();
    for (int i = 0; i < setting_count; i++)
        hide(&settings[i]);
}

static void after_fork_in_parent(void)
{
    if (!is_spawning)
        return;
    hide_path();
    runtime_folder[0] = '\0'; /* the runtime is started once */
}

static void after_fork_in_child(void)
{
    if (is_spawning)
        dpm_show_settings();
}

void dpm_set_runtime_folder(const char *folder)
{
    snprintf(runtime_folder, sizeof runtime_folder, "%s", folder);
}

static void watch_forks(void)
{
    pthread_atfork(NULL, after_fork_in_parent, after_fork_in_child);
}

void dpm_mark_spawn(bool begins)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (begins)
        show_path(); /* Open MPI searches PATH just before it forks */
    else
        after_fork_in_parent();
    is_spawning = begins;
}
