// AMD's disassembler, from the runtime's own copy of comgr. The roots have no header for it.
#include "parts.h"

#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t reader(uint64_t address, char *bytes, uint64_t size, void *text);
typedef void printer(const char *line, void *text);
typedef void annotator(uint64_t address, void *text);

static int (*create_info)(const char *target, reader *, printer *, annotator *, uint64_t *info);
static int (*disassemble_instruction)(uint64_t info, uint64_t address, void *text, uint64_t *size);

void load_disassembler(void) {
    void *comgr = NULL;
    // The library's name holds its major version.
    for (int major = 2; major < 20 && !comgr; major++) {
        char name[32];
        snprintf(name, sizeof name, "libamd_comgr.so.%d", major);
        comgr = dlopen(name, RTLD_NOW);
    }
    if (!comgr) {
        errx(EXIT_FAILURE, "kfd_sim needs libamd_comgr to execute kernels");
    }
    create_info = dlsym(comgr, "amd_comgr_create_disassembly_info");
    disassemble_instruction = dlsym(comgr, "amd_comgr_disassemble_instruction");
}

// cppcheck-suppress constParameterCallback
static uint64_t read_code(uint64_t address, char *bytes, uint64_t size, void *text) {
    (void)text;
    return read_memory(address, bytes, size) ? size : 0;
}

static void keep_line(const char *line, void *text) {
    snprintf(text, MAX_TEXT, "%s", line + strspn(line, " \t"));
}

// cppcheck-suppress constParameterCallback
static void ignore_annotation(uint64_t address, void *text) {
    (void)address;
    (void)text;
}

// comgr calls a disassembler for one ISA an "info". Each lasts as long as the process.
static uint64_t info_for(const struct isa *isa) {
    static struct known {
        struct isa isa;
        uint64_t info;
        struct known *next;
    } * first;
    for (const struct known *known = first; known; known = known->next) {
        if (!strcmp(known->isa.name, isa->name)) {
            return known->info;
        }
    }
    char target[MAX_TEXT];
    snprintf(target, sizeof target, "amdgcn-amd-amdhsa--%s", isa->name);
    uint64_t info = 0;
    struct known *added = malloc(sizeof *added);
    if (!added || create_info(target, read_code, keep_line, ignore_annotation, &info)) {
        errx(EXIT_FAILURE, "kfd_sim gets no disassembler for %s from comgr", isa->name);
    }
    *added = (struct known){.isa = *isa, .info = info, .next = first};
    first = added;
    return info;
}

unsigned disassemble(const struct isa *isa, uint64_t address, char text[MAX_TEXT]) {
    uint64_t size = 0;
    return disassemble_instruction(info_for(isa), address, text, &size) ? 0 : size;
}
