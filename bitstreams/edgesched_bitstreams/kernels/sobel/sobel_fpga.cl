// Pixels pass through two line buffers and a 3 x 3 window, one for each turn of the loop.
// An image wider than the line buffers is taken in strips, so it may be of any size.
#define STRIP 2048

__attribute__((reqd_work_group_size(1, 1, 1)))
__kernel void sobel(__global const uchar *restrict image, __global float *restrict out, float scale,
                    int height, int width)
{
    uchar older[STRIP + 2], newer[STRIP + 2], window[3][3] = {{0}};
    if (height == 0)
        return;

    for (int left = 0; left < width; left += STRIP) {
        const int columns = min(STRIP, width - left) + 2;
        for (int row = 0; row < height + 2; row++) {
            for (int column = 0; column < columns; column++) {
                #pragma unroll
                for (int i = 0; i < 3; i++) {
                    window[i][0] = window[i][1];
                    window[i][1] = window[i][2];
                }
                const int y = clamp(row - 1, 0, height - 1), x = clamp(left + column - 1, 0, width - 1);
                window[0][2] = row > 1 ? older[column] : 0;
                window[1][2] = older[column] = row > 0 ? newer[column] : 0;
                window[2][2] = newer[column] = image[y * width + x];

                const int gx = window[0][2] - window[0][0] + 2 * (window[1][2] - window[1][0])
                             + window[2][2] - window[2][0];
                const int gy = window[2][0] - window[0][0] + 2 * (window[2][1] - window[0][1])
                             + window[2][2] - window[0][2];
                if (row > 1 && column > 1)
                    out[(row - 2) * width + (left + column - 2)] = sqrt((float)(gx * gx + gy * gy)) * scale;
            }
        }
    }
}
