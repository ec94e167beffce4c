/* An OpenCL driver that only describes devices: one for each way of giving a PCI address, and an FPGA. */
#include "../../support/devices/icd.h"

static struct device { void **dispatch; uint64_t type; const char *name, *extensions; uint32_t unified; } devices[] = {
    {dispatch, 4, " Integrated  GPU ", "cl_khr_pci_bus_info", 1},
    {dispatch, 4, "Green GPU", "cl_nv_device_attribute_query", 0},
    {dispatch, 4, "Red GPU", "cl_amd_device_attribute_query", 0},
    {dispatch, 8, "FPGA board", "", 0},
};

static int device_ids(void *self, uint64_t type, unsigned room, void **ids, unsigned *count) {
    for (unsigned i = 0; ids && i < room && i < 4; i++) ids[i] = &devices[i];
    if (count) *count = 4;
    return 0;
}

static int device_info(struct device *self, unsigned name, size_t size, void *value, size_t *size_out) {
    switch (name) {
    case 0x1000: NUMBERS(uint64_t, self->type);
    case 0x1010: NUMBERS(uint64_t, 1ull << 31);
    case 0x101F: NUMBERS(uint64_t, 1ull << 33);
    case 0x1027: NUMBERS(uint32_t, 1);
    case 0x102B: TEXT(self->name);
    case 0x1030: TEXT(self->extensions);
    case 0x1031: NUMBERS(void *, &platform);
    case 0x1035: NUMBERS(uint32_t, self->unified);
    case 0x410F: NUMBERS(uint32_t, 0, 0, 2, 0);
    case 0x4008: NUMBERS(uint32_t, 0x3b);
    case 0x4009: NUMBERS(uint32_t, 5 << 3);
    case 0x400A: NUMBERS(uint32_t, 1);
    case 0x4037: NUMBERS(uint8_t, 1, [21] = 0xc3, 0, 1);
    }
    return -30;
}

static int start(void) {
    puts("drivers print");
    fflush(stdout);
#ifdef CRASH
    fputs("out of luck\n", stderr);
    abort();
#endif
    dispatch[2] = device_ids, dispatch[3] = device_info;
    return 1;
}
