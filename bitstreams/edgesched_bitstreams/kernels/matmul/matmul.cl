// Dimension 0 runs along a row, so that neighbouring work items read neighbouring elements of b.
__kernel void matmul(__global const float *a, __global const float *b, __global float *out,
                     int m, int n, int k)
{
    const size_t column = get_global_id(0), row = get_global_id(1);
    if (column >= (size_t)n || row >= (size_t)m)
        return;

    float sum = 0.0f;
    for (size_t i = 0; i < (size_t)k; i++)
        sum += a[row * k + i] * b[i * n + column];
    out[row * n + column] = sum;
}
