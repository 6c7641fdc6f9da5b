// Reads and writes a wave's registers. A scalar operand is the same in every lane.
#include "parts.h"

#include <assert.h>
#include <string.h>

uint32_t *register_word(struct wave *wave, const struct operand *operand, unsigned word,
                        unsigned lane) {
    unsigned number = operand->first_register + word;
    assert(number < (operand->kind == VECTOR ? VECTOR_REGISTERS : SCALAR_REGISTERS));
    return operand->kind == VECTOR ? &wave->vectors[number][lane] : &wave->scalars[number];
}

static bool is_register(const struct operand *operand) {
    return operand->kind == SCALAR || operand->kind == VECTOR;
}

// Arithmetic has at most two words. Only loads and stores have more.
uint64_t read_operand(struct wave *wave, const struct operand *operand, unsigned lane) {
    if (!is_register(operand)) {
        return operand->constant;
    }
    uint64_t high = operand->words > 1 ? *register_word(wave, operand, 1, lane) : 0;
    return high << 32 | *register_word(wave, operand, 0, lane);
}

void write_operand(struct wave *wave, const struct operand *operand, unsigned lane,
                   uint64_t value) {
    if (!is_register(operand)) {
        return;
    }
    *register_word(wave, operand, 0, lane) = value;
    if (operand->words > 1) {
        *register_word(wave, operand, 1, lane) = value >> 32;
    }
}

static struct operand mask_at(const struct wave *wave, unsigned first_register) {
    return (struct operand){
        .kind = SCALAR, .first_register = first_register, .words = wave->lanes / 32};
}

uint64_t read_mask(struct wave *wave, unsigned first_register) {
    struct operand operand = mask_at(wave, first_register);
    return read_operand(wave, &operand, 0);
}

void write_mask(struct wave *wave, unsigned first_register, uint64_t mask) {
    struct operand operand = mask_at(wave, first_register);
    write_operand(wave, &operand, 0, mask);
}

bool is_active(struct wave *wave, unsigned lane) {
    return read_mask(wave, EXEC) >> lane & 1;
}

float as_float(uint32_t bits) {
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

uint32_t bits_of(float number) {
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}
