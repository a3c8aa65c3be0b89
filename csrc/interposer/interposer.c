/* A small library that Python loads globally, so that it hears of every call in which MPI reads its
 * settings, whether mpi4py, PETSc or another extension makes it. It is linked to no MPI, and passes
 * each call on to the library that the caller would have reached without it. */
#include <dlfcn.h>
#include <stddef.h>

#define EXPORTED __attribute__((visibility("default")))

/* Stands for any argument of these calls, all of which fit a register. */
typedef void *word;
typedef int mpi_call(word, word, word, word, word, word, word, word, word);

static void (*before)(void), (*after)(void);
static const char *default_library;

EXPORTED void dpm_interpose(void (*show)(void), void (*hide)(void), const char *library)
{
    before = show, after = hide, default_library = library;
}

static mpi_call *find_in(const char *file, const char *name)
{
    mpi_call *call = NULL;
    void *library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (library) {
        *(void **)&call = dlsym(library, name);
        dlclose(library);
    }
    return call;
}

static int pass_on(const char *name, void *caller, const word a[9])
{
    Dl_info found;
    mpi_call *call = dladdr(caller, &found) ? find_in(found.dli_fname, name) : NULL;
    call = call ? call : find_in(default_library, name);
    if (!call)
        return -1;
    before();
    int status = call(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
    after();
    return status;
}

#define PASS_ON(...) pass_on(__func__, __builtin_return_address(0), (word[9]){__VA_ARGS__})

EXPORTED int MPI_Init(word argc, word argv)
{
    return PASS_ON(argc, argv);
}

EXPORTED int MPI_Init_thread(word argc, word argv, word required, word provided)
{
    return PASS_ON(argc, argv, required, provided);
}

EXPORTED int mpi_init_(word error)
{
    return PASS_ON(error);
}

EXPORTED int mpi_init_thread_(word required, word provided, word error)
{
    return PASS_ON(required, provided, error);
}

EXPORTED int MPI_Comm_spawn(word command, word argv, word count, word info, word root, word comm,
                            word children, word errors)
{
    return PASS_ON(command, argv, count, info, root, comm, children, errors);
}

EXPORTED int MPI_Comm_spawn_multiple(word programs, word commands, word argvs, word counts,
                                     word infos, word root, word comm, word children, word errors)
{
    return PASS_ON(programs, commands, argvs, counts, infos, root, comm, children, errors);
}
