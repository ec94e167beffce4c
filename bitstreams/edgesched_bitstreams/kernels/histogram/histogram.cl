#define BINS 256
#define ITEMS 32  // the manifest's local_size

// Each work item counts a stretch of the data in a row of its own, so only the sums need to be atomic.
// counts starts as zeros, as every output does.
__attribute__((reqd_work_group_size(ITEMS, 1, 1)))
__kernel void histogram(__global const uchar *data, __global uint *counts, int n)
{
    // 16 bits keep this within every device's local memory. A row is added up before it can overflow.
    __local ushort rows[ITEMS][BINS];
    const int item = get_local_id(0), items = get_global_size(0);
    const int stretch = (n + items - 1) / items;
    const int first = get_global_id(0) * stretch;

    for (int done = 0; done < stretch; done += USHRT_MAX) {
        for (int bin = 0; bin < BINS; bin++)
            rows[item][bin] = 0;
        const int end = min(n, first + min(stretch, done + USHRT_MAX));
        for (int i = first + done; i < end; i++)
            rows[item][data[i]]++;
        barrier(CLK_LOCAL_MEM_FENCE);

        for (int bin = item; bin < BINS; bin += ITEMS) {
            uint sum = 0;
            for (int row = 0; row < ITEMS; row++)
                sum += rows[row][bin];
            if (sum)
                atomic_add(&counts[bin], sum);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
