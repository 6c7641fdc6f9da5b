// What becomes of a packet that dispatches a kernel. With KFD_SIM_EXECUTE=1 the kernel runs, on the
// GPU's true ISA, and a line is added to the tree's file `dispatches`. Without it nothing runs, and
// what a kernel or a copy should have written is garbage.
#include "interpreter/interpreter.h"
#include "kfd_sim.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The start of HSA's hsa_kernel_dispatch_packet_t.
struct dispatch_packet {
    uint32_t header_and_setup; // cppcheck-suppress unusedStructMember
    uint16_t group_size[3];
    uint32_t grid_size[3];
    uint32_t private_size;
    uint32_t local_size; // cppcheck-suppress unusedStructMember
    const struct kernel_descriptor *kernel;
    uint64_t arguments;
};

// LLVM's kernel_descriptor_t. ROCR's copy kernels have an older header, with these fields alike.
struct kernel_descriptor {
    uint8_t sizes[16]; // cppcheck-suppress unusedStructMember
    int64_t entry_offset;
    uint8_t other_resources[28]; // cppcheck-suppress unusedStructMember
    uint32_t resources_2;
    uint16_t properties;
};

enum { HAS_32_LANES = 1 << 10 };

// The codes that ROCR's handler of queue errors knows.
enum { APERTURE_VIOLATION_CODE = 0x20000000, ILLEGAL_INSTRUCTION_CODE = 0x40000000 };

// By custom, a test that ends with this status could not be run.
enum { EXIT_SKIPPED = 77 };

static bool is_executing;

void prepare_dispatches(void) {
    is_executing = getenv("KFD_SIM_EXECUTE") != NULL;
    if (is_executing) {
        load_disassembler();
    }
}

static struct isa isa_of(const struct gpu *gpu) {
    uint32_t version = gpu->gfx_target_version;
    struct isa isa = {.major = version / 10000};
    snprintf(isa.name, sizeof isa.name, "gfx%u%u%x", isa.major, version / 100 % 100, version % 100);
    return isa;
}

// Each of the lowest bits of a kernel's properties asks for one of these, in this order.
static void fill_user_registers(const struct dispatch_packet *packet, const void *queue,
                                struct launch *launch) {
    const struct {
        unsigned words;
        uint64_t value;
    } offers[] = {
        {4, 0}, // the buffer of scratch memory
        {2, (uintptr_t)packet},
        {2, (uintptr_t)queue},
        {2, packet->arguments},
        {2, 0}, // the dispatch's id
        {2, 0}, // the address of scratch memory
        {1, packet->private_size},
    };
    uint32_t *next = launch->user_registers;
    for (unsigned bit = 0; bit < COUNT(offers); bit++) {
        if (packet->kernel->properties >> bit & 1) {
            memcpy(next, &offers[bit].value, offers[bit].words == 1 ? 4 : 8);
            next += offers[bit].words;
        }
    }
    launch->user_register_count = packet->kernel->resources_2 >> 1 & 31;
}

// A line is like `gfx1100@03 320 finished: s_endpgm`, where 320 is the size of the grid.
static void record(const struct gpu *gpu, const struct launch *launch, const char *outcome,
                   const char *last) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/dispatches", tree_root());
    FILE *file = fopen(path, "ae");
    if (!file) {
        err(EXIT_FAILURE, "kfd_sim cannot write %s", path);
    }
    fprintf(file, "%s@%02x %u %s: %s\n", launch->isa.name, gpu->bus, launch->grid_size, outcome,
            last);
    fclose(file);
}

// Gives 0, or the code of a fault for the runtime. `queue` is ROCR's amd_queue_t.
uint32_t dispatch_kernel(const struct gpu *gpu, const void *any_packet, const void *queue) {
    if (!is_executing) {
        return 0;
    }
    const struct dispatch_packet *packet = any_packet;
    struct launch launch = {
        .isa = isa_of(gpu),
        .entry = (uintptr_t)packet->kernel + packet->kernel->entry_offset,
        .grid_size = packet->grid_size[0],
        .group_size = packet->group_size[0],
    };
    launch.lanes = launch.isa.major >= 10 && (packet->kernel->properties & HAS_32_LANES) ? 32 : 64;
    fill_user_registers(packet, queue, &launch);

    char last[MAX_TEXT] = "a grid of several dimensions";
    bool is_a_line = packet->grid_size[1] <= 1 && packet->grid_size[2] <= 1;
    switch (is_a_line ? interpret(&launch, last) : LACKING) {
    case FINISHED:
        record(gpu, &launch, "finished", last);
        return 0;
    case BAD_ADDRESS:
        record(gpu, &launch, "faulted", last);
        return APERTURE_VIOLATION_CODE;
    case ILLEGAL_INSTRUCTION:
        record(gpu, &launch, "faulted", last);
        return ILLEGAL_INSTRUCTION_CODE;
    default:
        fprintf(stderr, "kfd_sim lacks `%s` on %s\n", last, launch.isa.name);
        _exit(EXIT_SKIPPED);
    }
}
