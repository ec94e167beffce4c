// Where the centre of an output pixel lies among the input's: between `before` and `after`.
static float locate(int index, int length, int out_length, int *before, int *after)
{
    const float place = fmax((index + 0.5f) * ((float)length / out_length) - 0.5f, 0.0f);
    *before = min((int)place, length - 1);
    *after = min(*before + 1, length - 1);
    return place - floor(place);
}

__kernel void resize_normalise(__global const uchar *image, __global const float *mean,
                               __global const float *std, __global float *out, float scale,
                               int height, int width, int out_height, int out_width)
{
    if (get_global_id(0) >= (size_t)out_width || get_global_id(1) >= (size_t)out_height)
        return;
    const int x = get_global_id(0), y = get_global_id(1);
    int left, right, top, bottom;
    const float across = locate(x, width, out_width, &left, &right);
    const float down = locate(y, height, out_height, &top, &bottom);
    __global const uchar *above = image + top * width * 3, *below = image + bottom * width * 3;

    for (int channel = 0; channel < 3; channel++) {
        const float upper = mix((float)above[left * 3 + channel], (float)above[right * 3 + channel], across);
        const float lower = mix((float)below[left * 3 + channel], (float)below[right * 3 + channel], across);
        out[(channel * out_height + y) * out_width + x] =
            (mix(upper, lower, down) * scale - mean[channel]) / std[channel];
    }
}
