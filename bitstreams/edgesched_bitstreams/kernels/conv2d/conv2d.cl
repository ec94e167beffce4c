// Cross-correlation: weights[weights_height / 2][weights_width / 2] lies on the output's own pixel.
__kernel void conv2d(__global const float *image, __global const float *weights, __global float *out,
                     int height, int width, int weights_height, int weights_width)
{
    if (get_global_id(0) >= (size_t)width || get_global_id(1) >= (size_t)height)
        return;
    const int x = get_global_id(0), y = get_global_id(1);
    const int left = x - weights_width / 2, top = y - weights_height / 2;

    // The padding adds nothing, so the loops cover only the weights that lie on the image.
    const int first_row = max(0, -top), end_row = min(weights_height, height - top);
    const int first_column = max(0, -left), end_column = min(weights_width, width - left);
    float sum = 0.0f;
    for (int row = first_row; row < end_row; row++)
        for (int column = first_column; column < end_column; column++)
            sum += weights[row * weights_width + column] * image[(top + row) * width + (left + column)];
    out[y * width + x] = sum;
}
