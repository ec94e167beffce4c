__kernel void vector_add(__global const float *a, __global const float *b, __global float *out, int n)
{
    const size_t i = get_global_id(0);
    if (i < (size_t)n)
        out[i] = a[i] + b[i];
}
