#include "platform/site.h"

#include "platform/library.h"
#include "platform/settings.h"
#include "platform/workarounds.h"

#include <limits.h>
#include <pthread.h>
#include <pwd.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Open MPI, its launcher PRRTE, and PMIx each have variables and files of their own. */
typedef struct {
    const char *prefix, *name, *folder_variable;
} project;
static const project open_mpi = {"OMPI", "openmpi", "OPAL_SYSCONFDIR"};
static const project runtimes[] = {{"PRTE", "prte", "PRTE_SYSCONFDIR"},
                                   {"PMIX", "pmix", "PMIX_SYSCONFDIR"}};

static char site_folder[PATH_MAX], sets_folder[PATH_MAX];

/* Only the library knows where it was installed or moved to. The part that knows can be opened by
 * itself before MPI_Init, though not closed again. */
static void ask_for_folders(void)
{
    int (*open_part)(void *, int);
    char *(*expand)(const char *);
    void *part = dpm_mpi_symbol("opal_installdirs_base_framework");
    *(void **)&open_part = dpm_mpi_symbol("mca_base_framework_open");
    *(void **)&expand = dpm_mpi_symbol("opal_install_dirs_expand");
    if (!dpm_uses(DPM_SITE_FOLDER) || !part || !open_part || !expand || open_part(part, 0) != 0)
        return;
    char *site = expand("${sysconfdir}"), *sets = expand("${pkgdatadir}/amca-param-sets");
    snprintf(site_folder, sizeof site_folder, "%s", site ? site : "");
    snprintf(sets_folder, sizeof sets_folder, "%s", sets ? sets : "");
    free(site);
    free(sets);
}

static const char *site_folder_of(const project *of)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, ask_for_folders);
    return getenv(of->folder_variable) ? getenv(of->folder_variable) : site_folder;
}

static const char *home_folder(void)
{
    const struct passwd *user = getenv("HOME") ? NULL : getpwuid(geteuid());
    return user ? user->pw_dir : getenv("HOME") ? getenv("HOME") : "";
}

static const char *from_environment(const project *of, const char *parameter)
{
    char name[128];
    snprintf(name, sizeof name, "%s_MCA_%s", of->prefix, parameter);
    return getenv(name);
}

static bool read_variable(const project *of, const char *parameter, dpm_site_setting *found)
{
    const char *given = from_environment(of, parameter);
    if (given)
        snprintf(found->value, sizeof found->value, "%s", given);
    return found->is_set = given != NULL;
}

/* A line is `name = value` or `--mca name value`, and the last one counts. */
static bool read_file(const char *folder, const char *file_name, const char *parameter,
                      dpm_site_setting *found)
{
    char line[PATH_MAX + DPM_SETTING_BYTES], name[128], value[DPM_SETTING_BYTES];
    snprintf(line, sizeof line, "%s/%s", file_name[0] == '/' ? "" : folder, file_name);
    FILE *file = fopen(line, "re");
    for (bool in_comment = false; file && fgets(line, sizeof line, file);) {
        bool is_comment = in_comment || strncmp(line + strspn(line, " \t"), "/*", 2) == 0;
        in_comment = is_comment && !strstr(line, "*/");
        if (is_comment || (sscanf(line, " %*[-]mca %127s %1023s", name, value) < 2 &&
                           sscanf(line, " %127[^ \t=] = %1023[^\r\n]", name, value) < 2))
            continue;
        if (strcmp(name, parameter) != 0)
            continue;
        found->is_set = true;
        char *end = found->value; /* without quotes and spaces, which no list of names needs */
        for (const char *at = value; *at; at++)
            if (!strchr(" \t\"'", *at))
                *end++ = *at;
        *end = '\0';
    }
    if (file)
        fclose(file);
    return found->is_set;
}

/* Files that a variable lists. The first one that has the parameter counts. */
static bool read_listed(const char *list, const char *folder, const char *parameter,
                        dpm_site_setting *found)
{
    char name[PATH_MAX];
    for (size_t length = 0; list && *list; list += length + (list[length] != '\0')) {
        length = strcspn(list, ",:");
        snprintf(name, sizeof name, "%.*s", (int)length, list);
        if (read_file(folder, name, parameter, found))
            return true;
    }
    return false;
}

static bool read_usual_files(const project *of, const char *parameter, dpm_site_setting *found)
{
    char own[64], sites[64];
    const char *listed = from_environment(of, "mca_base_param_files");
    listed = listed ? listed : from_environment(of, "mca_param_files");
    if (listed)
        return read_listed(listed, ".", parameter, found);
    snprintf(own, sizeof own, ".%s/mca-params.conf", of->name);
    snprintf(sites, sizeof sites, "%s-mca-params.conf", of->name);
    return read_file(home_folder(), own, parameter, found) ||
           read_file(site_folder_of(of), sites, parameter, found);
}

/* The files of `mpiexec --tune` and `-am`, which may be named without their folder. */
static bool read_sets(const char *parameter, dpm_site_setting *found)
{
    const char *lists[] = {from_environment(&open_mpi, "mca_base_envar_file_prefix"),
                           from_environment(&open_mpi, "mca_base_param_file_prefix")};
    const char *path = from_environment(&open_mpi, "mca_base_param_file_path");
    for (int i = 0; i < 2; i++)
        if (read_listed(lists[i], path ? path : sets_folder, parameter, found) ||
            read_listed(lists[i], ".", parameter, found))
            return true;
    return false;
}

dpm_site_setting dpm_find_mpi_setting(const char *parameter)
{
    dpm_site_setting found = {0};
    if (read_file(site_folder_of(&open_mpi), "openmpi-mca-params-override.conf", parameter, &found))
        found.is_final = true;
    else if (!read_variable(&open_mpi, parameter, &found) && !read_sets(parameter, &found))
        read_usual_files(&open_mpi, parameter, &found);
    return found;
}

char *dpm_mpi_setting_value(const char *parameter, char value[DPM_SETTING_BYTES])
{
    return memcpy(value, dpm_find_mpi_setting(parameter).value, DPM_SETTING_BYTES);
}

bool dpm_allows_component(const char *framework, const char *name, const char *older_name)
{
    char variable[64], *rest = NULL;
    snprintf(variable, sizeof variable, "OMPI_MCA_%s", framework);
    dpm_site_setting choice = dpm_find_mpi_setting(framework);
    const char *own = dpm_getenv(variable);
    if (own && !choice.is_final)
        snprintf(choice.value, sizeof choice.value, "%s", own);
    bool lists_exclusions = !choice.value[0] || choice.value[0] == '^', is_listed = false;
    for (char *each = strtok_r(choice.value, "^, ", &rest); each;
         each = strtok_r(NULL, ", ", &rest))
        is_listed |= strcmp(each, name) == 0 || (older_name && strcmp(each, older_name) == 0);
    return is_listed != lists_exclusions;
}

dpm_site_setting dpm_find_runtime_setting(const char *const *parameters)
{
    dpm_site_setting found = {0};
    for (; *parameters && !found.is_set; parameters++) {
        found = dpm_find_mpi_setting(*parameters);
        for (int i = 0; i < 2 && !found.is_set; i++)
            if (!read_variable(&runtimes[i], *parameters, &found))
                read_usual_files(&runtimes[i], *parameters, &found);
    }
    return found;
}

/* PBS and SGE give a file with a host at the start of each line. */
static bool names_several_hosts(const char *path)
{
    char first[256], other[256];
    FILE *file = path ? fopen(path, "re") : NULL;
    if (!file)
        return false;
    bool differs = false, has_first = fscanf(file, "%255s%*[^\n]", first) == 1;
    while (has_first && !differs && fscanf(file, "%255s%*[^\n]", other) == 1)
        differs = strcmp(first, other) != 0;
    fclose(file);
    return differs;
}

bool dpm_allocation_spans_hosts(void)
{
    char second[256];
    const char *slurm = getenv("SLURM_JOB_NUM_NODES"), *lsf = getenv("LSB_MCPU_HOSTS");
    return (slurm && strtol(slurm, NULL, 10) > 1) ||
           (lsf && sscanf(lsf, "%*s %*s %255s", second) == 1) ||
           names_several_hosts(getenv("PBS_NODEFILE")) ||
           names_several_hosts(getenv("PE_HOSTFILE"));
}

/* A launcher may have bound this process to one core, so the parent's count too. */
int dpm_count_cores(void)
{
    cpu_set_t own, parents;
    if (sched_getaffinity(0, sizeof own, &own) != 0)
        return (int)sysconf(_SC_NPROCESSORS_ONLN);
    if (sched_getaffinity(getppid(), sizeof parents, &parents) == 0)
        CPU_OR(&own, &own, &parents);
    return CPU_COUNT(&own);
}
