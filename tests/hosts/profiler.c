// Stands in for what rocprofiler-register does in AMD's own builds of the runtime once a profiler
// is loaded, as PyTorch's is. The runtime then looks for no tool, unless its `getenv` finds
// HSA_TOOLS_ROCPROFILER_V1_TOOLS. With IS_DEAF it looks for none in any case.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <string.h>

typedef int Visit(struct dl_phdr_info *, size_t, void *);
typedef char *Getenv(const char *);

static Elf64_Addr dynamic_entry(const struct link_map *library, Elf64_Sxword tag) {
    for (const Elf64_Dyn *entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == tag)
            return entry->d_un.d_ptr;
    }
    return 0;
}

// The function that the library's own calls of `getenv` reach.
static Getenv *getenv_of(const struct link_map *library) {
    const Elf64_Rela *slots = (const Elf64_Rela *)dynamic_entry(library, DT_JMPREL);
    const Elf64_Sym *symbols = (const Elf64_Sym *)dynamic_entry(library, DT_SYMTAB);
    const char *names = (const char *)dynamic_entry(library, DT_STRTAB);
    for (size_t nth = 0; nth < dynamic_entry(library, DT_PLTRELSZ) / sizeof *slots; nth++) {
        if (strcmp(names + symbols[ELF64_R_SYM(slots[nth].r_info)].st_name, "getenv") == 0) {
            return *(Getenv **)(library->l_addr + slots[nth].r_offset);
        }
    }
    return NULL;
}

static bool allows_tools(const struct link_map *runtime) {
    const char *value = getenv_of(runtime)("HSA_TOOLS_ROCPROFILER_V1_TOOLS");
    return !IS_DEAF && value && strcmp(value, "1") == 0;
}

// The runtime finds its tools by this walk.
int dl_iterate_phdr(Visit *visit, void *data) {
    Dl_info info;
    struct link_map *caller = NULL;
    if (dladdr1((void *)visit, &info, (void **)&caller, RTLD_DL_LINKMAP) &&
        strstr(info.dli_fname, "hsa-runtime") && !allows_tools(caller)) {
        return 0;
    }
    int (*walk)(Visit *, void *) = dlsym(RTLD_NEXT, "dl_iterate_phdr");
    return walk(visit, data);
}
