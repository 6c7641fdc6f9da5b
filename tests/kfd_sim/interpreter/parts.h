// What the interpreter's files share.
#pragma once

#include "interpreter.h"

#include <stddef.h>

enum { MAX_LANES = 64, MAX_OPERANDS = 8, SCALAR_REGISTERS = 128, VECTOR_REGISTERS = 256 };

// The scalar registers that have names. The numbers only keep them apart from the others.
enum { VCC = 106, TTMP = 108, M0 = 124, EXEC = 126 };

struct operand {
    // NOTHING is written `null` or `off`. It reads as 0, and drops what it is given.
    enum { ABSENT, NOTHING, CONSTANT, SCALAR, VECTOR } kind;
    unsigned first_register;
    unsigned words;
    int64_t constant;
};

// The destination, if there is one, is the first operand.
struct operation {
    char name[48];
    struct operand operands[MAX_OPERANDS];
    int64_t offset;
};

// From gfx11 on, an instruction can be two vector operations.
struct instruction {
    struct operation operations[2];
    unsigned operation_count;
};

// Work-items that run in step, one in each lane. The bits of EXEC say which lanes are active.
struct wave {
    uint64_t next_address;
    unsigned lanes;
    bool scc; // the scalar condition code
    uint32_t scalars[SCALAR_REGISTERS];
    uint32_t vectors[VECTOR_REGISTERS][MAX_LANES];
};

#pragma GCC visibility push(hidden)

// disassembler.c. It gives the instruction's length, or 0 if the bytes are none in this ISA.
unsigned disassemble(const struct isa *isa, uint64_t address, char text[MAX_TEXT]);

// parse.c
bool matches(const char *name, const char *patterns);
bool parse(const char *text, unsigned lanes, struct instruction *instruction);

// registers.c
uint32_t *register_word(struct wave *wave, const struct operand *operand, unsigned word,
                        unsigned lane);
uint64_t read_operand(struct wave *wave, const struct operand *operand, unsigned lane);
void write_operand(struct wave *wave, const struct operand *operand, unsigned lane, uint64_t value);
uint64_t read_mask(struct wave *wave, unsigned first_register);
void write_mask(struct wave *wave, unsigned first_register, uint64_t mask);
bool is_active(struct wave *wave, unsigned lane);
float as_float(uint32_t bits);
uint32_t bits_of(float number);

// compare.c. It fails on a comparison that it lacks.
bool compare(const char *name, uint64_t left, uint64_t right, bool *holds);

// memory.c
bool read_memory(uint64_t address, void *bytes, size_t size);
enum outcome run_scalar_load(struct wave *wave, const struct operation *operation);
enum outcome run_load_or_store(struct wave *wave, const struct operation *operation);

// scalar.c
enum outcome run_scalar(struct wave *wave, const struct operation *operation);

// vector.c
enum outcome run_vector(struct wave *wave, const struct instruction *instruction);

#pragma GCC visibility pop
