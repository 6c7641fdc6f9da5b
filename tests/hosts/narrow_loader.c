// Stands in for a 32-bit program and its loader. It opens what the vendor directory registers, and
// prints the file of each library that loads. Built as a library, it is also the driver.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    const char *named = getenv("OCL_ICD_VENDORS");
    const char *vendors = named ? named : "/etc/OpenCL/vendors";
    DIR *directory = opendir(vendors);
    if (!directory)
        return 1;
    for (const struct dirent *entry; (entry = readdir(directory));) {
        char path[4096], name[4096];
        snprintf(path, sizeof path, "%s/%s", vendors, entry->d_name);
        FILE *file = fopen(path, "r");
        if (!file)
            return 1;
        void *library = fscanf(file, "%4095s", name) == 1 ? dlopen(name, RTLD_LAZY) : NULL;
        struct link_map *map;
        if (library && dlinfo(library, RTLD_DI_LINKMAP, &map) == 0)
            puts(map->l_name);
        fclose(file);
    }
    return closedir(directory);
}
