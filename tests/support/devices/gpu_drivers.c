/* Stands in for an OpenCL driver, for libnvidia-ml and for libcuda. It lists the GPUs in the file beside it,
   and runs nothing. See gpu_drivers.py. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "icd.h"

static struct gpu {
    void **dispatch;
    char name[96], model[96], uuid[48];
    int vendor, bus, unified, mig;
} gpus[32], *shown[32];
static unsigned count, shown_count;

static int load(void) {
    Dl_info own;
    char path[4096];
    dladdr(load, &own);
    snprintf(path, sizeof path, "%s.gpus", own.dli_fname);
    FILE *file = fopen(path, "r");
    if (!file || fscanf(file, "%63[^\n]", platform.name) != 1) return 0;
    struct gpu *gpu = gpus;
    while (fscanf(file, " %95[^|]|%95[^|]|%47[^|]|%d %d %d %d", gpu->name, gpu->model, gpu->uuid, &gpu->vendor,
                  &gpu->bus, &gpu->unified, &gpu->mig) == 7)
        gpu++->dispatch = dispatch;
    count = gpu - gpus;
    return !fclose(file);
}

static int is_slice(struct gpu *gpu) { return !strncmp(gpu->uuid, "MIG-", 4); }

/* As CUDA does. The file has the fastest card first. */
static void choose_shown(int is_cuda) {
    char *variable = is_cuda ? getenv("CUDA_VISIBLE_DEVICES") : NULL;
    shown_count = 0;
    for (unsigned i = 0; !variable && i < count; i++)
        if (!gpus[i].mig) shown[shown_count++] = &gpus[i];
    for (char *name = variable ? strtok(strdup(variable), ",") : NULL; name; name = strtok(NULL, ","))
        for (unsigned i = 0; i < count; i++)
            if (*name <= '9' ? atoi(name) == i : !strncmp(gpus[i].uuid, name, strlen(name))) shown[shown_count++] = &gpus[i];
    for (unsigned i = 0; i < shown_count; i++)
        if (is_slice(shown[i])) shown[0] = shown[i], shown_count = 1;
}

static int write_uuid(struct gpu *gpu, unsigned char *uuid) {
    for (char *text = gpu->uuid + 3; *text; text += 2) sscanf(text += *text == '-', "%2hhx", uuid++);
    return 0;
}

/* --- OpenCL --- */

static int device_ids(void *self, uint64_t type, unsigned room, void **ids, unsigned *found) {
    for (unsigned i = 0; ids && i < room && i < shown_count; i++) ids[i] = shown[i];
    if (found) *found = shown_count;
    return shown_count ? 0 : -1;
}

static int device_info(struct gpu *gpu, unsigned name, size_t size, void *value, size_t *size_out) {
    switch (name) {
    case 0x1000: NUMBERS(uint64_t, 4);
    case 0x1001: NUMBERS(uint32_t, gpu->vendor);
    case 0x1010: case 0x101F: NUMBERS(uint64_t, 1ull << 33);
    case 0x1027: NUMBERS(uint32_t, 1);
    case 0x102B: TEXT(gpu->name);
    case 0x1030: TEXT(gpu->bus < 0 ? "" : gpu->vendor == 0x1002 ? "cl_khr_pci_bus_info cl_amd_device_attribute_query"
                      : strcmp(gpu->uuid, "none") ? "cl_khr_pci_bus_info cl_khr_device_uuid" : "cl_khr_pci_bus_info");
    case 0x1031: NUMBERS(void *, &platform);
    case 0x1035: NUMBERS(uint32_t, gpu->unified);
    case 0x106A: return write_uuid(gpu, value);
    case 0x4038: TEXT(gpu->model);
    case 0x410F: NUMBERS(uint32_t, 0xe5, gpu->bus, 0, 0);
    }
    return -30;
}

static int start(void) {
    if (!load()) return 0;
    choose_shown(!strcmp(platform.name, "NVIDIA CUDA"));
    dispatch[2] = device_ids, dispatch[3] = device_info;
    return 1;
}

/* --- CUDA --- */

int cuInit(unsigned flags) { return load() && (choose_shown(1), shown_count) ? 0 : 100; }
int cuDeviceGetCount(int *found) { return *found = shown_count, 0; }
int cuDeviceGet(int *device, int number) { return *device = number, 0; }
int cuDeviceGetUuid_v2(unsigned char *uuid, int device) { return write_uuid(shown[device], uuid); }

/* --- NVML, which counts along the bus --- */

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9 };
struct pci { char legacy[16]; unsigned domain, bus; };
struct memory { uint64_t total, free, used; };
struct process { unsigned pid; uint64_t used; };

int nvmlInitWithFlags(unsigned flags) { return load() ? 0 : DRIVER_NOT_LOADED; }
int nvmlDeviceGetCount_v2(unsigned *found) {
    for (unsigned i = *found = 0; i < count; i++) *found += !is_slice(&gpus[i]);
    return 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **gpu) {
    for (int bus = 0; bus < 256; bus++)
        for (*gpu = gpus; *gpu < gpus + count; ++*gpu)
            if ((*gpu)->bus == bus && !is_slice(*gpu) && !index--) return 0;
    return NOT_FOUND;
}
int nvmlDeviceGetMigMode(struct gpu *gpu, unsigned *now, unsigned *next) { return (*now = *next = gpu->mig) ? 0 : NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(struct gpu *gpu, unsigned *most) { return *most = 7, 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(struct gpu *card, unsigned index, struct gpu **gpu) {
    for (*gpu = gpus; *gpu < gpus + count; ++*gpu)
        if ((*gpu)->bus == card->bus && is_slice(*gpu) && !index--) return 0;
    return NOT_FOUND;
}
int nvmlDeviceGetName(struct gpu *gpu, char *name, unsigned room) { return strcpy(name, gpu->name), 0; }
int nvmlDeviceGetUUID(struct gpu *gpu, char *uuid, unsigned room) { return strcpy(uuid, gpu->uuid), 0; }
int nvmlDeviceGetPciInfo_v3(struct gpu *gpu, struct pci *pci) {
    return pci->domain = 0xe5, pci->bus = gpu->bus, 0;
}
int nvmlDeviceGetMemoryInfo(struct gpu *gpu, struct memory *memory) {
    return memory->total = 1ull << (is_slice(gpu) ? 30 : 33), memory->used = gpu - gpus, 0;
}
/* The caller, with the memory that STAND_IN_GPU_BYTES gives. */
int nvmlDeviceGetComputeRunningProcesses_v3(struct gpu *gpu, unsigned *found, struct process *processes) {
    const char *bytes = getenv("STAND_IN_GPU_BYTES");
    if (!bytes) return NOT_SUPPORTED;
    *found = 1;
    if (!processes) return INSUFFICIENT_SIZE;
    return processes->pid = getpid(), processes->used = strtoull(bytes, 0, 10), 0;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, struct gpu **gpu) {
    for (*gpu = gpus; *gpu < gpus + count; ++*gpu)
        if (!strcmp((*gpu)->uuid, uuid)) return 0;
    return NOT_FOUND;
}
