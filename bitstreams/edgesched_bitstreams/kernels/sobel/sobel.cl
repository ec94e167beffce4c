__kernel void sobel(__global const uchar *image, __global float *out, float scale, int height, int width)
{
    if (get_global_id(0) >= (size_t)width || get_global_id(1) >= (size_t)height)
        return;
    const int x = get_global_id(0), y = get_global_id(1);
    const int left = max(x - 1, 0), right = min(x + 1, width - 1);
    __global const uchar *above = image + max(y - 1, 0) * width;
    __global const uchar *level = image + y * width;
    __global const uchar *below = image + min(y + 1, height - 1) * width;

    const int gx = above[right] - above[left] + 2 * (level[right] - level[left]) + below[right] - below[left];
    const int gy = below[left] - above[left] + 2 * (below[x] - above[x]) + below[right] - above[right];
    out[y * width + x] = sqrt((float)(gx * gx + gy * gy)) * scale;
}
