__kernel void fir(__global const float *signal, __global const float *taps, __global float *out,
                  int n, int tap_count)
{
    if (get_global_id(0) >= (size_t)n)
        return;
    const int i = get_global_id(0), end = min(tap_count, i + 1);

    float sum = 0.0f;
    for (int j = 0; j < end; j++)
        sum += taps[j] * signal[i - j];
    out[i] = sum;
}
