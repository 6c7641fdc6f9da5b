// Runs a launch's waves one after the other, so there is no local memory, barrier or scratch.
#include "parts.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

// No kernel of the tests, and no copy kernel, is longer. Going further counts as a bad address,
// which is our rule: a real GPU would run whatever it found there.
enum { MAX_CODE_WORDS = 1024 };

// Code for another ISA can read as these. An export hands pixels or vertices to the graphics
// pipeline, which a kernel does not have. That it counts as illegal is our rule too.
#define NEVER_IN_A_KERNEL "v_illegal s_code_end exp*"

// An instruction is disassembled when the first wave reaches it. Until then its size is 0.
struct decoded {
    unsigned size;
    char text[MAX_TEXT];
    struct instruction instruction;
};

static enum outcome run_instruction(struct wave *wave, const struct instruction *instruction) {
    const struct operation *operation = &instruction->operations[0];
    if (!instruction->operation_count) {
        return RUNNING;
    }
    if (matches(operation->name, "s_endpgm")) {
        return FINISHED;
    }
    if (matches(operation->name, "s_load_b* s_load_dword*")) {
        return run_scalar_load(wave, operation);
    }
    if (matches(operation->name, "flat_load_* flat_store_* global_load_* global_store_*")) {
        return run_load_or_store(wave, operation);
    }
    if (matches(operation->name, "s_*")) {
        return run_scalar(wave, operation);
    }
    return matches(operation->name, "v_*") ? run_vector(wave, instruction) : LACKING;
}

static enum outcome decode(const struct launch *launch, uint64_t address, struct decoded *decoded) {
    decoded->size = disassemble(&launch->isa, address, decoded->text);
    if (!decoded->size) {
        snprintf(decoded->text, MAX_TEXT, "no instruction");
        return ILLEGAL_INSTRUCTION;
    }
    if (matches(decoded->text, NEVER_IN_A_KERNEL)) {
        return ILLEGAL_INSTRUCTION;
    }
    return parse(decoded->text, launch->lanes, &decoded->instruction) ? RUNNING : LACKING;
}

static enum outcome run_wave(const struct launch *launch, struct wave *wave,
                             struct decoded code[MAX_CODE_WORDS], char last[MAX_TEXT]) {
    for (;;) {
        uint64_t word = (wave->next_address - launch->entry) / 4;
        if (word >= MAX_CODE_WORDS) {
            snprintf(last, MAX_TEXT, "outside the code");
            return BAD_ADDRESS;
        }
        struct decoded *decoded = &code[word];
        enum outcome outcome =
            decoded->size ? RUNNING : decode(launch, wave->next_address, decoded);
        if (outcome == RUNNING) {
            wave->next_address += decoded->size;
            outcome = run_instruction(wave, &decoded->instruction);
        }
        if (outcome != RUNNING) {
            memcpy(last, decoded->text, MAX_TEXT);
            return outcome;
        }
    }
}

// Sets up the wave for these work-items of a group, as LLVM's "User Guide for AMDGPU Backend" has
// it under "Initial Kernel Execution State".
static void start_wave(const struct launch *launch, uint32_t group, uint32_t first_item,
                       unsigned items, struct wave *wave) {
    *wave = (struct wave){.next_address = launch->entry, .lanes = launch->lanes};
    memcpy(wave->scalars, launch->user_registers, 4 * launch->user_register_count);
    wave->scalars[launch->isa.major >= 12 ? TTMP + 9 : launch->user_register_count] = group;
    for (unsigned lane = 0; lane < items; lane++) {
        wave->vectors[0][lane] = first_item + lane;
    }
    write_mask(wave, EXEC, UINT64_MAX >> (64 - items));
}

enum outcome interpret(const struct launch *launch, char last[MAX_TEXT]) {
    // Only the queues' thread comes here, and these are large for its stack.
    static struct decoded code[MAX_CODE_WORDS];
    static struct wave wave;
    memset(code, 0, sizeof code);
    for (uint64_t start = 0; start < launch->grid_size; start += launch->group_size) {
        uint32_t items = MIN(launch->group_size, launch->grid_size - start);
        for (uint32_t first = 0; first < items; first += launch->lanes) {
            start_wave(launch, start / launch->group_size, first, MIN(launch->lanes, items - first),
                       &wave);
            enum outcome outcome = run_wave(launch, &wave, code, last);
            if (outcome != FINISHED) {
                return outcome;
            }
        }
    }
    return FINISHED;
}
