// Runs a kernel as a GPU of a given ISA would. AMD's disassembler turns the bytes into text for
// that ISA, and we run the text. So nothing here knows an encoding, one copy serves gfx9 to gfx12,
// and code that was built for another ISA means what it would mean to this GPU.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MAX_TEXT = 256, MAX_USER_REGISTERS = 32 };

// What came of an instruction, or of a whole kernel.
enum outcome { RUNNING, FINISHED, BAD_ADDRESS, ILLEGAL_INSTRUCTION, LACKING };

struct isa {
    unsigned major;
    char name[16];
};

// A kernel to run on a grid of one dimension.
struct launch {
    struct isa isa;
    uint64_t entry;
    unsigned lanes;
    uint32_t grid_size;
    uint32_t group_size;
    // What each wave finds in its first scalar registers.
    uint32_t user_registers[MAX_USER_REGISTERS];
    unsigned user_register_count;
};

#pragma GCC visibility push(hidden)

// disassembler.c
void load_disassembler(void);

// interpreter.c. It leaves the text of the last instruction in `last`.
enum outcome interpret(const struct launch *launch, char last[MAX_TEXT]);

#pragma GCC visibility pop
