#define BINS 256

__attribute__((reqd_work_group_size(1, 1, 1)))
__kernel void histogram(__global const uchar *restrict data, __global uint *restrict counts, int n)
{
    uint bins[BINS];
    for (int bin = 0; bin < BINS; bin++)
        bins[bin] = 0;

    // The latest bin's count stays in a register, so no turn reads the address that it writes.
    uchar latest = 0;
    uint count = 0;
    for (int i = 0; i < n; i++) {
        const uchar value = data[i];
        if (value != latest) {
            bins[latest] = count;
            count = bins[value];
            latest = value;
        }
        count++;
    }
    bins[latest] = count;

    for (int bin = 0; bin < BINS; bin++)
        counts[bin] = bins[bin];
}
