// Samples pass through a shift register, one for each turn of the loop.
// A filter of more than TAPS taps takes a pass over the signal for each TAPS of them.
#define TAPS 32

__attribute__((reqd_work_group_size(1, 1, 1)))
__kernel void fir(__global const float *restrict signal, __global const float *restrict taps,
                  __global float *restrict out, int n, int tap_count)
{
    for (int first = 0; first < min(max(tap_count, 1), n); first += TAPS) {
        float weights[TAPS], history[TAPS];
        for (int j = 0; j < TAPS; j++) {
            weights[j] = first + j < tap_count ? taps[first + j] : 0.0f;
            history[j] = 0.0f;
        }

        for (int i = first; i < n; i++) {
            #pragma unroll
            for (int j = TAPS - 1; j > 0; j--)
                history[j] = history[j - 1];
            history[0] = signal[i - first];

            // A term that does not exist is left out: multiplied by zero, an infinity would give NaN.
            float sum = first ? out[i] : 0.0f;
            #pragma unroll
            for (int j = 0; j < TAPS; j++)
                sum += first + j < tap_count && first + j <= i ? weights[j] * history[j] : 0.0f;
            out[i] = sum;
        }
    }
}
