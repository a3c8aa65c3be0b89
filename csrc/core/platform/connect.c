#include "platform/connect.h"

#include "platform/library.h"
#include "platform/workarounds.h"

#include <link.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* As in PMIx's stable ABI, whose headers not every Open MPI installs. */
typedef struct {
    char job[256];
    uint32_t rank;
} pmix_process;
static const uint32_t all_ranks = UINT32_MAX - 1;
typedef int pmix_collective(const pmix_process *, size_t, const void *, size_t);

static struct {
    pmix_collective *connect, *fence;
    int (*get)(const pmix_process *, const char *, const void *, size_t, void **);
    void (*free_values)(void *, size_t);
} pmix;

static _Thread_local bool is_across;
static bool is_diverted;

static int diverted_connect(const pmix_process *processes, size_t count, const void *options,
                            size_t option_count)
{
    if (!is_across)
        return pmix.connect(processes, count, options, option_count);
    int status = pmix.fence(processes, count, options, option_count);
    /* Open MPI looks for who shares this host only in the process's own store. If some found it
     * there and others did not, they would choose different collectives. */
    for (size_t i = 0; i < count && status == 0; i++) {
        pmix_process job = processes[i];
        void *peers = NULL;
        job.rank = all_ranks;
        if ((i == 0 || strcmp(job.job, processes[i - 1].job) != 0) &&
            pmix.get(&job, "pmix.lpeers", NULL, 0, &peers) == 0 && pmix.free_values)
            pmix.free_values(peers, 1);
    }
    return status;
}

static void *at(ElfW(Addr) address)
{
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

static bool is_read_only(const struct dl_phdr_info *library, ElfW(Addr) page, ElfW(Addr) page_bytes)
{
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = &library->dlpi_phdr[i];
        ElfW(Addr) start = library->dlpi_addr + part->p_vaddr;
        if (part->p_type == PT_GNU_RELRO && page + page_bytes > start &&
            page + page_bytes <= start + part->p_memsz)
            return true;
    }
    return false;
}

static void divert_entry(const struct dl_phdr_info *library, ElfW(Addr) entry)
{
    ElfW(Addr) page_bytes = (ElfW(Addr))sysconf(_SC_PAGESIZE), page = entry & ~(page_bytes - 1);
    if (mprotect(at(page), page_bytes, PROT_READ | PROT_WRITE) != 0)
        return;
    *(pmix_collective **)at(entry) = diverted_connect;
    is_diverted = true;
    if (is_read_only(library, page, page_bytes))
        mprotect(at(page), page_bytes, PROT_READ);
}

/* Overwrite the entries for PMIx_Connect in the table of imports of Open MPI's library: libmpi, or
 * from version 6 on libopen_mpi. Exporting a function of that name would work only if dpm were
 * loaded first. */
static int divert_in(struct dl_phdr_info *library, size_t size, void *path)
{
    (void)size;
    if (strcmp(library->dlpi_name, path) != 0 && !strstr(library->dlpi_name, "/libopen_mpi"))
        return 0;
    ElfW(Addr) base = library->dlpi_addr, tags[DT_NUM] = {0};
    for (int i = 0; i < library->dlpi_phnum; i++)
        if (library->dlpi_phdr[i].p_type == PT_DYNAMIC)
            for (const ElfW(Dyn) *tag = at(base + library->dlpi_phdr[i].p_vaddr); tag->d_tag; tag++)
                if (tag->d_tag > 0 && tag->d_tag < DT_NUM)
                    tags[tag->d_tag] = tag->d_un.d_ptr;
    if (sizeof base != sizeof(Elf64_Addr))
        return 1;
    ElfW(Addr) shift = tags[DT_SYMTAB] < base ? base : 0; /* glibc has added it, musl has not */
    const Elf64_Sym *symbols = at(shift + tags[DT_SYMTAB]);
    const char *names = at(shift + tags[DT_STRTAB]);
    const int tables[2][2] = {{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}};
    for (int table = 0; table < 2; table++) {
        const Elf64_Rela *imports = at(shift + tags[tables[table][0]]);
        for (size_t i = 0; i < tags[tables[table][1]] / sizeof *imports; i++)
            if (strcmp(names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name, "PMIx_Connect") ==
                0)
                divert_entry(library, base + imports[i].r_offset);
    }
    return 0;
}

static void divert(void)
{
    *(void **)&pmix.connect = dpm_mpi_symbol("PMIx_Connect");
    *(void **)&pmix.fence = dpm_mpi_symbol("PMIx_Fence");
    *(void **)&pmix.get = dpm_mpi_symbol("PMIx_Get");
    *(void **)&pmix.free_values = dpm_mpi_symbol("PMIx_Value_free");
    if (pmix.connect && pmix.fence && pmix.get)
        dl_iterate_phdr(divert_in, (void *)dpm_mpi_path());
}

bool dpm_can_connect_across_hosts(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!dpm_uses(DPM_CONNECT_BY_FENCE))
        return true;
    pthread_once(&once, divert);
    return is_diverted;
}

void dpm_connect_across_hosts(bool across)
{
    is_across = across && dpm_can_connect_across_hosts();
}
