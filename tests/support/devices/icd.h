/* What an OpenCL driver that only describes devices needs, for the ICD loader to take it. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ANSWER(pointer, length) \
    do { \
        if (value && size < (length)) return -30; \
        if (value) memcpy(value, pointer, length); \
        if (size_out) *size_out = length; \
        return 0; \
    } while (0)
#define TEXT(text) ANSWER(text, strlen(text) + 1)
#define NUMBERS(type, ...) do { type numbers[] = {__VA_ARGS__}; ANSWER(numbers, sizeof numbers); } while (0)

static void *dispatch[256];
static struct { void **dispatch; char name[64]; } platform = {dispatch, "made up"};

/* The driver's own: fills in dispatch[2], which lists devices, and dispatch[3], which describes one. 0 if it fails. */
static int start(void);

int clGetPlatformInfo(void *self, unsigned name, size_t size, void *value, size_t *size_out) {
    if (name == 0x901) TEXT("OpenCL 1.1 made up");
    if (name == 0x904) TEXT("cl_khr_icd");
    TEXT(platform.name);
}

static int platform_ids(unsigned room, void **ids, unsigned *count) {
    if (!start()) return -1001;
    dispatch[1] = clGetPlatformInfo;
    if (ids) ids[0] = &platform;
    if (count) *count = 1;
    return 0;
}

void *clGetExtensionFunctionAddress(const char *name) {
    if (!strcmp(name, "clIcdGetPlatformIDsKHR")) return platform_ids;
    return strcmp(name, "clGetPlatformInfo") ? NULL : clGetPlatformInfo;
}
