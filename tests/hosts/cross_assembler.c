// Asks the compiler and the assembler in AMD's comgr whether one chip has the instructions in
// another's code. The roots have no header for comgr.
//
// With no argument it prints the ISAs that comgr knows. With `KERNELS CODE CHIP [CODE CHIP]...` it
// compiles the OpenCL file for each CODE, and assembles the result for its CHIP. It prints a line
// for each pair: `accepted`, or the first instruction that was rejected.
#include <ctype.h>
#include <dlfcn.h>
#include <err.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TRIPLE "amdgcn-amd-amdhsa--"

typedef uint64_t handle;
enum { SOURCE = 1, LOG = 5, OPENCL_1_2 = 1, SOURCE_TO_BITCODE = 2 };

static void *comgr;
// Version 3 of comgr renumbered these actions.
static int bitcode_to_assembly, assembly_to_object;

// Calls a function of comgr, and gives its status. C lets a call with no prototype take any
// arguments.
#define TRY(name, ...) ((int (*)())dlsym(comgr, "amd_comgr_" #name))(__VA_ARGS__)
#define CALL(name, ...) (TRY(name, __VA_ARGS__) ? errx(EXIT_FAILURE, #name " failed") : (void)0)

static void load_comgr(void) {
    // The library's name holds its major version.
    for (int major = 2; major < 20 && !comgr; major++) {
        char name[32];
        snprintf(name, sizeof name, "libamd_comgr.so.%d", major);
        comgr = dlopen(name, RTLD_NOW);
        bitcode_to_assembly = major < 3 ? 7 : 5;
        assembly_to_object = major < 3 ? 10 : 8;
    }
    if (!comgr) {
        errx(EXIT_FAILURE, "libamd_comgr is missing");
    }
}

static handle set_with_source(const char *name, const char *text) {
    handle set = 0, data = 0;
    CALL(create_data_set, &set);
    CALL(create_data, SOURCE, &data);
    CALL(set_data, data, strlen(text), text);
    CALL(set_data_name, data, name);
    CALL(data_set_add, set, data);
    return set;
}

static char *text_in(handle set, int kind) {
    handle data = 0;
    size_t size = 0;
    CALL(action_data_get_data, set, kind, (size_t)0, &data);
    CALL(get_data, data, &size, NULL);
    char *text = calloc(size + 1, 1);
    CALL(get_data, data, &size, text);
    return text;
}

// Replaces the set by the action's results, among which is its log.
static bool act(int action, const char *isa, handle *set) {
    // Some LLVMs spell half a register as `v0.l` for gfx1100 and as `v0` for gfx1150, though the
    // bytes are the same. The first four options choose the second spelling for all.
    const char *options[] = {"-Xclang", "-target-feature", "-Xclang",      "-real-true16",
                             "-O3",     "-nogpulib",       "-cl-no-stdinc"};
    size_t option_count = action == SOURCE_TO_BITCODE ? 7 : action == bitcode_to_assembly ? 6 : 4;
    char target[64];
    snprintf(target, sizeof target, TRIPLE "%s", isa);
    handle info = 0, input = *set;
    CALL(create_action_info, &info);
    CALL(action_info_set_isa_name, info, target);
    CALL(action_info_set_language, info, OPENCL_1_2);
    CALL(action_info_set_option_list, info, options, option_count);
    CALL(action_info_set_logging, info, true);
    CALL(create_data_set, set);
    return !TRY(do_action, action, info, input, *set);
}

// Keeps only instructions and labels. The directives name the chip, and no other would take them.
static char *instructions_for(const char *isa, const char *kernels) {
    handle set = set_with_source("kernels.cl", kernels);
    if (!act(SOURCE_TO_BITCODE, isa, &set) || !act(bitcode_to_assembly, isa, &set)) {
        errx(EXIT_FAILURE, "cannot compile for %s: %s", isa, text_in(set, LOG));
    }
    char *assembly = text_in(set, SOURCE), *kept = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&kept, &size);
    for (const char *line = strtok(assembly, "\n"); line; line = strtok(NULL, "\n")) {
        if ((line[0] == '\t' && islower(line[1])) || !strncmp(line, ".LBB", 4)) {
            fprintf(stream, "%s\n", line);
        }
    }
    fclose(stream);
    free(assembly);
    return kept;
}

static void print_verdict(const char *instructions, const char *chip) {
    handle set = set_with_source("kernels.s", instructions);
    if (act(assembly_to_object, chip, &set)) {
        puts("accepted");
        return;
    }
    // The line after an error quotes the instruction.
    char *log = text_in(set, LOG), instruction[64];
    const char *error = strstr(log, "error: ");
    if (!error || sscanf(error, "%*[^\n] %63s", instruction) != 1) {
        errx(EXIT_FAILURE, "cannot assemble for %s: %s", chip, log);
    }
    puts(instruction);
    free(log);
}

static void print_isas(void) {
    size_t count = 0;
    CALL(get_isa_count, &count);
    for (size_t index = 0; index < count; index++) {
        const char *target = "";
        CALL(get_isa_name, index, &target);
        puts(strstr(target, "gfx"));
    }
}

int main(int argc, char **argv) {
    load_comgr();
    if (argc == 1) {
        print_isas();
        return 0;
    }
    char *kernels = NULL, *instructions = NULL;
    size_t size = 0;
    FILE *file = fopen(argv[1], "r");
    if (!file || getdelim(&kernels, &size, '\0', file) < 0) {
        err(EXIT_FAILURE, "%s", argv[1]);
    }
    fclose(file);
    for (int pair = 2; pair + 1 < argc; pair += 2) {
        // Compiling is the slow part, so neighbours with the same code share it.
        if (!instructions || strcmp(argv[pair], argv[pair - 2])) {
            free(instructions);
            instructions = instructions_for(argv[pair], kernels);
        }
        print_verdict(instructions, argv[pair + 1]);
    }
    free(instructions);
    free(kernels);
}
