// Works on tiles held in on-chip memory, so the matrices may be of any size.
#define TILE 16

__attribute__((reqd_work_group_size(1, 1, 1)))
__kernel void matmul(__global const float *restrict a, __global const float *restrict b,
                     __global float *restrict out, int m, int n, int k)
{
    float a_tile[TILE][TILE], b_tile[TILE][TILE], sums[TILE][TILE];

    for (int top = 0; top < m; top += TILE) {
        for (int left = 0; left < n; left += TILE) {
            for (int cell = 0; cell < TILE * TILE; cell++)
                sums[cell / TILE][cell % TILE] = 0.0f;

            for (int depth = 0; depth < k; depth += TILE) {
                for (int cell = 0; cell < TILE * TILE; cell++) {
                    const int i = cell / TILE, j = cell % TILE;
                    a_tile[i][j] = top + i < m && depth + j < k ? a[(top + i) * k + (depth + j)] : 0.0f;
                    b_tile[i][j] = depth + i < k && left + j < n ? b[(depth + i) * n + (left + j)] : 0.0f;
                }
                // Each turn adds to another sum, so none waits for the adder to finish the one before.
                for (int cell = 0; cell < TILE * TILE; cell++) {
                    const int i = cell / TILE, j = cell % TILE;
                    float sum = 0.0f;
                    #pragma unroll
                    for (int lane = 0; lane < TILE; lane++)
                        sum += a_tile[i][lane] * b_tile[lane][j];
                    sums[i][j] += sum;
                }
            }

            for (int cell = 0; cell < TILE * TILE; cell++) {
                const int i = cell / TILE, j = cell % TILE;
                if (top + i < m && left + j < n)
                    out[(top + i) * n + (left + j)] = sums[i][j];
            }
        }
    }
}
