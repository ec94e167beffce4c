// One output pixel for each turn of a pipelined loop. No turn depends on the one before it.

// Where the centre of an output pixel lies among the input's: between `before` and `after`.
static float locate(int index, int length, float step, int *before, int *after)
{
    const float place = fmax((index + 0.5f) * step - 0.5f, 0.0f);
    *before = min((int)place, length - 1);
    *after = min(*before + 1, length - 1);
    return place - floor(place);
}

__attribute__((reqd_work_group_size(1, 1, 1)))
__kernel void resize_normalise(__global const uchar *restrict image, __global const float *restrict mean,
                               __global const float *restrict std, __global float *restrict out, float scale,
                               int height, int width, int out_height, int out_width)
{
    if (out_height == 0 || out_width == 0)
        return;
    // The divisions are made once, so that the loop needs no divider.
    const float x_step = (float)width / out_width, y_step = (float)height / out_height;
    float centre[3], gain[3];
    for (int colour = 0; colour < 3; colour++) {
        centre[colour] = mean[colour];
        gain[colour] = 1.0f / std[colour];
    }

    for (int y = 0; y < out_height; y++) {
        int top, bottom;
        const float down = locate(y, height, y_step, &top, &bottom);
        const int above = top * width * 3, below = bottom * width * 3;
        for (int x = 0; x < out_width; x++) {
            int left, right;
            const float across = locate(x, width, x_step, &left, &right);
            #pragma unroll
            for (int colour = 0; colour < 3; colour++) {
                const int first = left * 3 + colour, second = right * 3 + colour;
                const float upper = mix((float)image[above + first], (float)image[above + second], across);
                const float lower = mix((float)image[below + first], (float)image[below + second], across);
                out[(colour * out_height + y) * out_width + x] =
                    (mix(upper, lower, down) * scale - centre[colour]) * gain[colour];
            }
        }
    }
}
