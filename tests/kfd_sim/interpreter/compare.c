// Comparisons of integers, scalar and vector. The name says all: `v_cmp_lt_i32`, `s_cmp_lg_u64`.
#include "parts.h"

#include <stdio.h>

bool compare(const char *name, uint64_t left, uint64_t right, bool *holds) {
    char relation[3];
    char type[4];
    if (sscanf(name, "%*c_%*[cmpx]_%2s_%3s", relation, type) != 2 ||
        !matches(relation, "eq ne lg lt le gt ge") || !matches(type, "i32 u32 i64 u64")) {
        return false;
    }
    // This drops the upper word, and puts the sign where a 64-bit number has it.
    if (matches(type, "i32 u32")) {
        left <<= 32;
        right <<= 32;
    }
    bool is_less = *type == 'i' ? (int64_t)left < (int64_t)right : left < right;
    if (left == right) {
        *holds = matches(relation, "eq le ge");
    } else {
        *holds = matches(relation, is_less ? "ne lg lt le" : "ne lg gt ge");
    }
    return true;
}
