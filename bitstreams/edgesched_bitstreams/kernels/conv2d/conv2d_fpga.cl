// Pixels pass through line buffers and a SIDE x SIDE window, one for each turn of the loop.
// Larger weights take a pass for each tile of them, and a wider image is taken in strips: any size will do.
#define SIDE 5
#define LAG (SIDE - 1)
#define STRIP 2048

__attribute__((reqd_work_group_size(1, 1, 1)))
__kernel void conv2d(__global const float *restrict image, __global const float *restrict weights,
                     __global float *restrict out,
                     int height, int width, int weights_height, int weights_width)
{
    float lines[LAG][STRIP + LAG], window[SIDE][SIDE] = {{0.0f}}, tile[SIDE][SIDE];
    if (height == 0 || width == 0)
        return;
    const int tiles_across = (weights_width + LAG) / SIDE;
    const int tiles = tiles_across * ((weights_height + LAG) / SIDE);

    for (int pass = 0; pass < tiles; pass++) {  // with no weights, out stays zeros
        const int tile_top = pass / tiles_across * SIDE, tile_left = pass % tiles_across * SIDE;
        const int rows_used = weights_height - tile_top, columns_used = weights_width - tile_left;
        for (int cell = 0; cell < SIDE * SIDE; cell++) {
            const int i = cell / SIDE, j = cell % SIDE;
            const bool used = i < rows_used && j < columns_used;
            tile[i][j] = used ? weights[(tile_top + i) * weights_width + (tile_left + j)] : 0.0f;
        }

        for (int left = 0; left < width; left += STRIP) {
            const int columns = min(STRIP, width - left) + LAG;
            for (int row = 0; row < height + LAG; row++) {
                for (int column = 0; column < columns; column++) {
                    const int y = row + (tile_top - weights_height / 2);
                    const int x = left + column + (tile_left - weights_width / 2);
                    const bool inside = y >= 0 && y < height && x >= 0 && x < width;
                    const float pixel = inside ? image[y * width + x] : 0.0f;
                    #pragma unroll
                    for (int i = 0; i < SIDE; i++) {
                        #pragma unroll
                        for (int j = 0; j < LAG; j++)
                            window[i][j] = window[i][j + 1];
                        window[i][LAG] = i == LAG ? pixel : row > 0 ? lines[i][column] : 0.0f;
                    }
                    #pragma unroll
                    for (int i = 0; i < LAG; i++)
                        lines[i][column] = window[i + 1][LAG];

                    // A weight that does not exist is left out: times zero, an infinity would give NaN.
                    float sum = 0.0f;
                    #pragma unroll
                    for (int cell = 0; cell < SIDE * SIDE; cell++) {
                        const int i = cell / SIDE, j = cell % SIDE;
                        sum += i < rows_used && j < columns_used ? tile[i][j] * window[i][j] : 0.0f;
                    }
                    if (row >= LAG && column >= LAG) {
                        const int at = (row - LAG) * width + (left + column - LAG);
                        out[at] = pass ? out[at] + sum : sum;
                    }
                }
            }
        }
    }
}
