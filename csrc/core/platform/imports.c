#include "platform/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    const char *library, *name;
    dpm_function *replacement; /* NULL only to look */
    void *usual;
    bool has_succeeded;
} diversion;

static void *at(ElfW(Addr) address)
{
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

static bool has_in_segment(const struct dl_phdr_info *library, ElfW(Word) type, ElfW(Addr) address)
{
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = &library->dlpi_phdr[i];
        if (part->p_type == type && address - (library->dlpi_addr + part->p_vaddr) < part->p_memsz)
            return true;
    }
    return false;
}

static bool overwrite(const struct dl_phdr_info *library, ElfW(Addr) entry, dpm_function *function)
{
    ElfW(Addr) page_bytes = (ElfW(Addr))sysconf(_SC_PAGESIZE), page = entry & ~(page_bytes - 1);
    if (mprotect(at(page), page_bytes, PROT_READ | PROT_WRITE) != 0)
        return false;
    atomic_store((dpm_function * _Atomic *)at(entry), function);
    if (has_in_segment(library, PT_GNU_RELRO, page + page_bytes - 1))
        mprotect(at(page), page_bytes, PROT_READ);
    return true;
}

/* An import that has not been called yet leads back into its own library. */
static bool is_untouched(const struct dl_phdr_info *library, ElfW(Addr) entry, void *usual)
{
    ElfW(Addr) target = *(ElfW(Addr) *)at(entry);
    return at(target) == usual || has_in_segment(library, PT_LOAD, target);
}

static int visit(struct dl_phdr_info *library, size_t size, void *subject)
{
    (void)size;
    diversion *wanted = subject;
    ElfW(Addr) base = library->dlpi_addr, tags[DT_NUM] = {0};
    if (sizeof base != sizeof(Elf64_Addr) || !strstr(library->dlpi_name, wanted->library))
        return 0;
    for (int i = 0; i < library->dlpi_phnum; i++)
        if (library->dlpi_phdr[i].p_type == PT_DYNAMIC)
            for (const ElfW(Dyn) *tag = at(base + library->dlpi_phdr[i].p_vaddr); tag->d_tag; tag++)
                if (tag->d_tag > 0 && tag->d_tag < DT_NUM)
                    tags[tag->d_tag] = tag->d_un.d_ptr;
    ElfW(Addr) shift = tags[DT_SYMTAB] < base ? base : 0; /* glibc has added it, musl has not */
    const Elf64_Sym *symbols = at(shift + tags[DT_SYMTAB]);
    const char *names = at(shift + tags[DT_STRTAB]);
    const int tables[2][2] = {{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}};
    for (int table = 0; table < 2; table++) {
        const Elf64_Rela *imports = at(shift + tags[tables[table][0]]);
        for (size_t i = 0; i < tags[tables[table][1]] / sizeof *imports; i++) {
            ElfW(Addr) entry = base + imports[i].r_offset;
            if (strcmp(names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name, wanted->name) == 0)
                wanted->has_succeeded |= wanted->replacement
                                             ? overwrite(library, entry, wanted->replacement)
                                             : is_untouched(library, entry, wanted->usual);
        }
    }
    return 0;
}

bool dpm_divert(const char *library, const char *name, dpm_function *replacement)
{
    diversion wanted = {library, name, replacement, dlsym(RTLD_DEFAULT, name), false};
    dl_iterate_phdr(visit, &wanted);
    return wanted.has_succeeded;
}

bool dpm_can_divert(const char *library, const char *name)
{
    return dpm_divert(library, name, NULL);
}
