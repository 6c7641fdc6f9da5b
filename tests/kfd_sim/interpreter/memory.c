// Loads and stores. The GPU shares the process's addresses. Each access goes through the kernel,
// so that a bad address is the GPU's fault to report, and not a crash of ours.
#include "parts.h"

#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

bool read_memory(uint64_t address, void *bytes, size_t size) {
    struct iovec ours = {bytes, size};
    struct iovec theirs = {(void *)(uintptr_t)address, size};
    return process_vm_readv(getpid(), &ours, 1, &theirs, 1, 0) == (ssize_t)size;
}

static bool write_memory(uint64_t address, void *bytes, size_t size) {
    struct iovec ours = {bytes, size};
    struct iovec theirs = {(void *)(uintptr_t)address, size};
    return process_vm_writev(getpid(), &ours, 1, &theirs, 1, 0) == (ssize_t)size;
}

// As `s_load_b64 DATA, BASE, OFFSET`. The hardware ignores an address's two lowest bits.
enum outcome run_scalar_load(struct wave *wave, const struct operation *operation) {
    const struct operand *operands = operation->operands;
    uint64_t address = read_operand(wave, &operands[1], 0) +
                       (int32_t)read_operand(wave, &operands[2], 0) + operation->offset;
    uint32_t *data = register_word(wave, &operands[0], 0, 0);
    return read_memory(address & ~3ull, data, 4 * operands[0].words) ? RUNNING : BAD_ADDRESS;
}

// What one lane moves.
struct transfer {
    const struct operand *data;
    size_t size;
    bool keeps_upper_half;
};

static bool load(struct wave *wave, const struct transfer *transfer, unsigned lane,
                 uint64_t address) {
    uint32_t words[4] = {0};
    if (transfer->keeps_upper_half) {
        words[0] = *register_word(wave, transfer->data, 0, lane) & 0xffff0000;
    }
    if (!read_memory(address, words, transfer->size)) {
        return false;
    }
    for (unsigned i = 0; i < transfer->data->words; i++) {
        *register_word(wave, transfer->data, i, lane) = words[i];
    }
    return true;
}

static bool store(struct wave *wave, const struct transfer *transfer, unsigned lane,
                  uint64_t address) {
    uint32_t words[4] = {0};
    for (unsigned i = 0; i < transfer->data->words; i++) {
        words[i] = *register_word(wave, transfer->data, i, lane);
    }
    return write_memory(address, words, transfer->size);
}

// As `global_load_b32 DATA, ADDRESS, BASE` and `global_store_b32 ADDRESS, DATA, BASE`. A `flat_`
// one has no base.
enum outcome run_load_or_store(struct wave *wave, const struct operation *operation) {
    const char *verb = strchr(operation->name, '_') + 1;
    const char *type = strchr(verb, '_') + 1;
    bool is_load = matches(verb, "load_*");
    bool is_byte = matches(type, "u8 ubyte b8 byte d16_u8");
    if (!is_byte && !matches(type, "dword dwordx* b32 b64 b96 b128")) {
        return LACKING;
    }
    const struct operand *data = &operation->operands[is_load ? 0 : 1];
    const struct operand *place = &operation->operands[is_load ? 1 : 0];
    uint64_t base = read_operand(wave, &operation->operands[2], 0) + operation->offset;
    struct transfer transfer = {
        .data = data,
        .size = is_byte ? 1 : 4 * data->words,
        .keeps_upper_half = matches(type, "d16_*"),
    };
    for (unsigned lane = 0; lane < wave->lanes; lane++) {
        uint64_t address = base + read_operand(wave, place, lane);
        if (is_active(wave, lane) && !(is_load ? load : store)(wave, &transfer, lane, address)) {
            return BAD_ADDRESS;
        }
    }
    return RUNNING;
}
