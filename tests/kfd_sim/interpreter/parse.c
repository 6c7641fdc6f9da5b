// Reads a line of the disassembler's, such as `global_load_b32 v2, v[0:1], off offset:16`.
#include "parts.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// These wait, or give hints. Here all is done at once and in order, so they do nothing.
#define IDLE "s_wait* s_nop s_clause s_delay_alu s_sendmsg s_set_inst_prefetch* s_inst_prefetch"

#define CACHE_MODIFIERS "glc slc dlc scope:* th:* sc0 sc1 nt"

// The patterns are words with spaces between them. One that ends in * is a prefix.
bool matches(const char *name, const char *patterns) {
    while (*patterns) {
        size_t length = strcspn(patterns, " ");
        bool is_prefix = patterns[length - 1] == '*';
        if (!strncmp(name, patterns, length - is_prefix) && (is_prefix || !name[length])) {
            return true;
        }
        patterns += length + strspn(patterns + length, " ");
    }
    return false;
}

static bool parse_named_register(const char *word, struct operand *operand) {
    static const struct {
        const char *name;
        unsigned first;
        unsigned words;
    } named[] = {
        {"vcc", VCC, 2},      {"vcc_lo", VCC, 1},       {"vcc_hi", VCC + 1, 1}, {"exec", EXEC, 2},
        {"exec_lo", EXEC, 1}, {"exec_hi", EXEC + 1, 1}, {"m0", M0, 1},
    };
    for (size_t i = 0; i < sizeof named / sizeof *named; i++) {
        if (!strcmp(word, named[i].name)) {
            *operand = (struct operand){
                .kind = SCALAR, .first_register = named[i].first, .words = named[i].words};
            return true;
        }
    }
    return false;
}

// One register, as `s4`, or several, as `v[0:3]`.
static bool parse_numbered_register(const char *word, struct operand *operand) {
    bool is_temporary = matches(word, "ttmp*");
    if (!is_temporary && !matches(word, "s* v*")) {
        return false;
    }
    const char *numbers = word + (is_temporary ? strlen("ttmp") : 1);
    unsigned first = 0;
    unsigned last = 0;
    int used = 0;
    if (sscanf(numbers, "%u%n", &first, &used) == 1) {
        last = first;
    } else if (sscanf(numbers, "[%u:%u]%n", &first, &last, &used) != 2) {
        return false;
    }
    *operand = (struct operand){
        .kind = *word == 'v' ? VECTOR : SCALAR,
        .first_register = first + (is_temporary ? TTMP : 0),
        .words = last - first + 1,
    };
    return !numbers[used];
}

// A number with a point stands for the bits of a float.
static bool parse_constant(const char *word, struct operand *operand) {
    char *end;
    *operand = (struct operand){.kind = CONSTANT, .words = 1, .constant = strtoll(word, &end, 0)};
    if (*end == '.') {
        operand->constant = bits_of(strtof(word, &end));
    }
    return !*end;
}

static bool parse_operand(const char *word, struct operand *operand) {
    if (matches(word, "null off")) {
        *operand = (struct operand){.kind = NOTHING, .words = 1};
        return true;
    }
    return parse_named_register(word, operand) || parse_numbered_register(word, operand) ||
           parse_constant(word, operand);
}

// Drops what only tells of the encoding: `v_dual_mov_b32` and `v_mov_b32_e32` are `v_mov_b32`.
static void set_name(struct operation *operation, const char *word) {
    bool is_dual = matches(word, "v_dual_*");
    snprintf(operation->name, sizeof operation->name, "%s%s", is_dual ? "v_" : "",
             word + (is_dual ? strlen("v_dual_") : 0));
    char *suffix = strrchr(operation->name, '_');
    if (suffix && matches(suffix, "_e32 _e64")) {
        *suffix = '\0';
    }
}

// A mask has a bit for each lane. From gfx10 on the disassembler assumes 32 lanes, but the
// runtime's copy kernels have 64.
static void size_masks(struct operation *operation, unsigned lanes) {
    struct operand *operands = operation->operands;
    unsigned words = lanes / 32;
    if (matches(operation->name, "v_cmp_*")) {
        operands[0].words = words;
    } else if (matches(operation->name, "v_add_co_* v_addc_co_u32")) {
        operands[1].words = words;
        operands[4].words = words;
    } else if (matches(operation->name, "v_cndmask_b32")) {
        operands[3].words = words;
    }
}

static bool parse_operation(char *text, unsigned lanes, struct operation *operation) {
    // vector.c has only this form of the packed move.
    char *selection = strstr(text, " op_sel:[0,1]");
    if (matches(text, "v_pk_mov_b32*")) {
        if (!selection) {
            return false;
        }
        *selection = '\0';
    }
    char *rest;
    set_name(operation, strtok_r(text, " ,", &rest));
    unsigned count = 0;
    for (const char *word; (word = strtok_r(NULL, " ,", &rest));) {
        if (matches(word, "offset:*")) {
            operation->offset = strtoll(word + strlen("offset:"), NULL, 0);
        } else if (matches(word, CACHE_MODIFIERS)) {
            continue;
        } else if (count == MAX_OPERANDS || !parse_operand(word, &operation->operands[count++])) {
            return false;
        }
    }
    size_masks(operation, lanes);
    return true;
}

// Fails on an operand or a modifier that we lack. An idle instruction has no operation.
bool parse(const char *text, unsigned lanes, struct instruction *instruction) {
    *instruction = (struct instruction){0};
    char copy[MAX_TEXT];
    snprintf(copy, sizeof copy, "%.*s", (int)strcspn(text, " "), text);
    if (matches(copy, IDLE)) {
        return true;
    }
    snprintf(copy, sizeof copy, "%s", text);
    char *separator = strstr(copy, " :: ");
    instruction->operation_count = separator ? 2 : 1;
    if (separator) {
        *separator = '\0';
        if (!parse_operation(separator + strlen(" :: "), lanes, &instruction->operations[1])) {
            return false;
        }
    }
    return parse_operation(copy, lanes, &instruction->operations[0]);
}
