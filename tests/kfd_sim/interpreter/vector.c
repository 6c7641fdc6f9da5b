// Vector instructions, which run in each active lane. Several have a new name in a later ISA.
#include "parts.h"

#include <math.h>

// These have a second destination, for a mask of the lanes that carried.
#define CARRYING "v_add_co_* v_addc_co_u32 v_mad_u64_u32 v_mad_co_u64_u32"

// What an operation reads in one lane.
struct sources {
    uint64_t a;
    uint64_t b;
    uint64_t c;
    // Where the third source is a mask, this lane's bit of it.
    bool bit_of_c;
    uint64_t old_destination;
};

struct results {
    uint64_t values[MAX_LANES];
    uint64_t carries;
};

static uint32_t multiply_and_add(uint32_t a, uint32_t b, uint32_t c) {
    return bits_of(fmaf(as_float(a), as_float(b), as_float(c)));
}

// Each of the next two fails if it lacks the operation.

static bool plain(const char *name, struct sources in, uint64_t *result) {
    if (matches(name, "v_mov_b32 v_mov_b64")) {
        *result = in.a;
    } else if (matches(name, "v_pk_mov_b32")) {
        *result = (in.a & UINT32_MAX) | (in.b & ~(uint64_t)UINT32_MAX);
    } else if (matches(name, "v_cndmask_b32")) {
        *result = in.bit_of_c ? in.b : in.a;
    } else if (matches(name, "v_add_u32 v_add_nc_u32")) {
        *result = in.a + in.b;
    } else if (matches(name, "v_add3_u32")) {
        *result = in.a + in.b + in.c;
    } else if (matches(name, "v_and_b32")) {
        *result = in.a & in.b;
    } else if (matches(name, "v_lshlrev_b32")) {
        *result = in.b << (in.a % 32);
    } else if (matches(name, "v_lshlrev_b64")) {
        *result = in.b << (in.a % 64);
    } else if (matches(name, "v_lshl_add_u64")) {
        *result = (in.a << (in.b % 8)) + in.c;
    } else if (matches(name, "v_ashrrev_i32")) {
        *result = (int32_t)in.b >> (in.a % 32);
    } else if (matches(name, "v_ashrrev_i64")) {
        *result = (int64_t)in.b >> (in.a % 64);
    } else if (matches(name, "v_add_f32")) {
        *result = bits_of(as_float(in.a) + as_float(in.b));
    } else if (matches(name, "v_fma_f32")) {
        *result = multiply_and_add(in.a, in.b, in.c);
    } else if (matches(name, "v_fmac_f32")) {
        *result = multiply_and_add(in.a, in.b, in.old_destination);
    } else {
        return false;
    }
    return true;
}

static bool carrying(const char *name, struct sources in, uint64_t *result, bool *carry) {
    uint64_t a = in.a & UINT32_MAX;
    uint64_t b = in.b & UINT32_MAX;
    if (matches(name, "v_mad_u64_u32 v_mad_co_u64_u32")) {
        *carry = __builtin_add_overflow(a * b, in.c, result);
        return true;
    }
    if (matches(name, "v_add_co_u32")) {
        *result = a + b;
    } else if (matches(name, "v_add_co_ci_u32 v_addc_co_u32")) {
        *result = a + b + in.bit_of_c;
    } else {
        return false;
    }
    *carry = *result >> 32;
    return true;
}

static bool calculate(struct wave *wave, const struct operation *operation,
                      struct results *results) {
    bool is_carrying = matches(operation->name, CARRYING);
    const struct operand *sources = &operation->operands[is_carrying ? 2 : 1];
    for (unsigned lane = 0; lane < wave->lanes; lane++) {
        if (!is_active(wave, lane)) {
            continue;
        }
        struct sources in = {
            .a = read_operand(wave, &sources[0], lane),
            .b = read_operand(wave, &sources[1], lane),
            .c = read_operand(wave, &sources[2], lane),
            .old_destination = read_operand(wave, &operation->operands[0], lane),
        };
        in.bit_of_c = in.c >> lane & 1;
        bool carry = false;
        if (is_carrying ? !carrying(operation->name, in, &results->values[lane], &carry)
                        : !plain(operation->name, in, &results->values[lane])) {
            return false;
        }
        results->carries |= (uint64_t)carry << lane;
    }
    return true;
}

static void write_results(struct wave *wave, const struct operation *operation,
                          const struct results *results) {
    for (unsigned lane = 0; lane < wave->lanes; lane++) {
        if (is_active(wave, lane)) {
            write_operand(wave, &operation->operands[0], lane, results->values[lane]);
        }
    }
    if (matches(operation->name, CARRYING)) {
        write_operand(wave, &operation->operands[1], 0, results->carries);
    }
}

// `v_cmpx` also leaves only the lanes active in which it holds. From gfx10 on that is all it does,
// and it has no destination.
static enum outcome run_comparison(struct wave *wave, const struct operation *operation) {
    bool has_destination = operation->operands[2].kind != ABSENT;
    const struct operand *sources = &operation->operands[has_destination ? 1 : 0];
    uint64_t mask = 0;
    for (unsigned lane = 0; lane < wave->lanes; lane++) {
        bool holds = false;
        if (!compare(operation->name, read_operand(wave, &sources[0], lane),
                     read_operand(wave, &sources[1], lane), &holds)) {
            return LACKING;
        }
        mask |= (uint64_t)(holds && is_active(wave, lane)) << lane;
    }
    if (has_destination) {
        write_operand(wave, &operation->operands[0], 0, mask);
    }
    if (matches(operation->name, "v_cmpx_*")) {
        write_mask(wave, EXEC, mask);
    }
    return RUNNING;
}

enum outcome run_vector(struct wave *wave, const struct instruction *instruction) {
    if (matches(instruction->operations[0].name, "v_cmp_* v_cmpx_*")) {
        return run_comparison(wave, &instruction->operations[0]);
    }
    // Both operations of a pair read their sources before either writes.
    struct results results[2] = {0};
    for (unsigned i = 0; i < instruction->operation_count; i++) {
        if (!calculate(wave, &instruction->operations[i], &results[i])) {
            return LACKING;
        }
    }
    for (unsigned i = 0; i < instruction->operation_count; i++) {
        write_results(wave, &instruction->operations[i], &results[i]);
    }
    return RUNNING;
}
