#define LANES 16  // floats in one 512-bit word of memory

__attribute__((reqd_work_group_size(1, 1, 1)))
__kernel void vector_add(__global const float *restrict a, __global const float *restrict b,
                         __global float *restrict out, int n)
{
    // The rest has a loop of its own: a condition in this one would keep its accesses from being merged.
    const int whole = n - n % LANES;
    for (int i = 0; i < whole; i += LANES) {
        #pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            out[i + lane] = a[i + lane] + b[i + lane];
    }
    for (int i = whole; i < n; i++)
        out[i] = a[i] + b[i];
}
