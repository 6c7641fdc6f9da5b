/* Loads libclsteer.so into a HIP program, after ROCr is mapped and before it
 * initialises.
 *
 * `clsteer run` preloads this where environment variables cannot express the
 * plan. The library itself cannot be preloaded, as it exports OpenCL's names.
 * This is C because stable Rust cannot read a return address.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

/* The start-up code of every library calls this hook of gprof's, if anything
 * defines it. */
void __gmon_start__(void) {
  Dl_info caller;
  if (!dladdr(__builtin_return_address(0), &caller) ||
      !strstr(caller.dli_fname, "hsa-runtime")) {
    return;
  }
  /* Of several copies of the library, the first one that was loaded does the
   * work. */
  void *library = dlopen("libclsteer.so", RTLD_NOW | RTLD_NOLOAD);
  if (!library) {
    library = dlopen("$ORIGIN/libclsteer.so", RTLD_NOW);
  }
  void (*hook)(void) =
      library ? dlsym(library, "clsteer_hook_amd_runtimes") : NULL;
  if (hook) {
    hook();
  }
  /* A failure of ours is not one for the program to find. */
  dlerror();
}
