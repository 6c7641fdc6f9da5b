// Scalar instructions, which run once for the whole wave. Several have a new name in a later ISA.
#include "parts.h"

static enum outcome branch(struct wave *wave, const struct operation *operation) {
    bool has_vcc = read_mask(wave, VCC) != 0;
    bool has_exec = read_mask(wave, EXEC) != 0;
    const struct {
        const char *name;
        bool is_taken;
    } branches[] = {
        {"s_branch", true},
        {"s_cbranch_scc0", !wave->scc},
        {"s_cbranch_scc1", wave->scc},
        {"s_cbranch_vccz", !has_vcc},
        {"s_cbranch_vccnz", has_vcc},
        {"s_cbranch_execz", !has_exec},
        {"s_cbranch_execnz", has_exec},
    };
    for (size_t i = 0; i < sizeof branches / sizeof *branches; i++) {
        if (matches(operation->name, branches[i].name)) {
            int16_t words = operation->operands[0].constant;
            wave->next_address += branches[i].is_taken ? 4 * words : 0;
            return RUNNING;
        }
    }
    return LACKING;
}

// Each of the next three fails if the operation is none of its kind.

// These leave the condition code alone.
static bool plain(const char *name, uint64_t a, uint64_t b, bool scc, uint64_t *result) {
    if (matches(name, "s_mov_b32 s_mov_b64")) {
        *result = a;
    } else if (matches(name, "s_movk_i32")) {
        *result = (int16_t)a;
    } else if (matches(name, "s_cselect_b32 s_cselect_b64")) {
        *result = scc ? a : b;
    } else if (matches(name, "s_mul_i32")) {
        *result = a * b;
    } else if (matches(name, "s_add_f32")) {
        *result = bits_of(as_float(a) + as_float(b));
    } else if (matches(name, "s_add_nc_u64")) {
        *result = a + b;
    } else if (matches(name, "s_sub_nc_u64")) {
        *result = a - b;
    } else {
        return false;
    }
    return true;
}

// These set the condition code to their carry, borrow or overflow.
static bool carrying(const char *name, uint32_t a, uint32_t b, bool *scc, uint64_t *result) {
    if (matches(name, "s_add_i32 s_add_co_i32")) {
        int32_t sum;
        *scc = __builtin_add_overflow((int32_t)a, (int32_t)b, &sum);
        *result = sum;
        return true;
    }
    if (matches(name, "s_add_u32 s_add_co_u32")) {
        *result = (uint64_t)a + b;
    } else if (matches(name, "s_addc_u32 s_add_co_ci_u32")) {
        *result = (uint64_t)a + b + *scc;
    } else if (matches(name, "s_sub_u32")) {
        *result = (uint64_t)a - b;
    } else if (matches(name, "s_subb_u32")) {
        *result = (uint64_t)a - b - *scc;
    } else {
        return false;
    }
    *scc = *result >> 32;
    return true;
}

// These set the condition code if any bit of their result is set.
static bool bitwise(const char *name, uint64_t a, uint64_t b, unsigned width, bool *scc,
                    uint64_t *result) {
    uint64_t all_bits = width == 64 ? UINT64_MAX : UINT32_MAX;
    if (matches(name, "s_and_b*")) {
        *result = a & b;
    } else if (matches(name, "s_andn2_b* s_and_not1_b*")) {
        *result = a & ~b;
    } else if (matches(name, "s_or_b*")) {
        *result = a | b;
    } else if (matches(name, "s_xor_b*")) {
        *result = a ^ b;
    } else if (matches(name, "s_lshl_b*")) {
        *result = a << (b % width);
    } else if (matches(name, "s_lshr_b*")) {
        *result = (a & all_bits) >> (b % width);
    } else {
        return false;
    }
    *scc = (*result & all_bits) != 0;
    return true;
}

enum outcome run_scalar(struct wave *wave, const struct operation *operation) {
    const char *name = operation->name;
    const struct operand *first = &operation->operands[0];
    uint64_t a = read_operand(wave, &operation->operands[1], 0);
    uint64_t b = read_operand(wave, &operation->operands[2], 0);
    if (matches(name, "s_branch s_cbranch_*")) {
        return branch(wave, operation);
    }
    if (matches(name, "s_cmp_*")) {
        return compare(name, read_operand(wave, first, 0), a, &wave->scc) ? RUNNING : LACKING;
    }
    uint64_t result = 0;
    if (matches(name, "s_and_saveexec_*")) {
        result = read_mask(wave, EXEC);
        write_mask(wave, EXEC, result & a);
        wave->scc = (result & a) != 0;
    } else if (!plain(name, a, b, wave->scc, &result) &&
               !carrying(name, a, b, &wave->scc, &result) &&
               !bitwise(name, a, b, first->words > 1 ? 64 : 32, &wave->scc, &result)) {
        return LACKING;
    }
    write_operand(wave, first, 0, result);
    return RUNNING;
}
